"""Password guessing: many short sessions with a service that asks for a login, or with many."""

import polars as pl

from oddflow.behaviour import wording
from oddflow.behaviour.activity import INBOUND, PAIR
from oddflow.behaviour.detector import Detector, Measure, Role, Row, excess
from oddflow.behaviour.tables import HOUR, MINUTE
from oddflow.behaviour.windows import Window
from oddflow.traffic.protocols import TCP

c = pl.col
# Each is known by its opening or, failing that, by its registered ports.
LOGINS = {
    "ftp": (21,),
    "ssh": (22,),
    "telnet": (23,),
    "pop3": (110, 995),
    "imap": (143, 993),
    "smb": (445,),
    "mssql": (1433,),
    "mysql": (3306,),
    "rdp": (3389,),
    "pgsql": (5432,),
    "rfb": (5900,),
    "winrm": (5985, 5986),
}
MAX_LOGIN_BYTES = 20_000  # a session that carries more got in

_IS_LOGIN = c("app_proto").is_in(list(LOGINS)).fill_null(False) | (
    (c("proto") == TCP) & c("dest_port").is_in([port for each in LOGINS.values() for port in each])
)
_IS_SHORT = c("bytes_toserver") + c("bytes_toclient") < MAX_LOGIN_BYTES
_IS_ATTEMPT = _IS_LOGIN & _IS_SHORT & c("conversed")
_SESSIONS = Measure(
    c("flows"), floor=4, scopes=[["host", "direction", "service"], ["direction", "service"]]
)


def _describe(row: Row) -> tuple[str, str | None]:
    is_target = row["direction"] == "inbound"
    verb = (
        "is a target of password guessing: it got"
        if is_target
        else "is guessing passwords: it opened"
    )
    text = (
        f"{verb} {row['flows']:,} short {wording.service(row)} sessions in {wording.span(row)} "
        f"{wording.to_peer(row)}"
    )
    return text, wording.usually(row, f"{row['usual']:,.0f} in 10 min")


GUESSING = Detector(
    kind="guessing",
    name="guessing",
    role=Role.BLATANT,
    window=Window("logins", PAIR, 10 * MINUTE, lambda _: _IS_ATTEMPT),
    measure=_SESSIONS,
    score=excess(_SESSIONS, factor=6),
    describe=_describe,
    next_step="Look for failed logins in the server's log, and for a success after them.",
    sign="beacon",  # both count a pair's repeated calls
    technique=("T1110", "Brute Force"),
)

_SERVERS = Measure(c("flows"), floor=4, scopes=[["client", "service"], ["direction", "service"]])


def _describe_spraying(row: Row) -> tuple[str, str | None]:
    text = (
        f"may be spraying passwords: it opened short {wording.service(row)} sessions with "
        f"{row['flows']:,} hosts in {wording.span(row)}"
    )
    return text, wording.usually(row, f"{row['usual']:,.0f} new ones in an hour")


SPRAYING = Detector(
    kind="spraying",
    name="guessing",
    role=Role.ATTACK,
    window=Window(
        "login_servers",
        ["client", "service"],
        HOUR,
        lambda profiles: _IS_ATTEMPT & c("new_contact") & ~INBOUND & ~profiles.is_usual_contact(),
        listed="dest_ip",
    ),
    measure=_SERVERS,
    score=excess(_SERVERS, factor=6),
    describe=_describe_spraying,
    next_step="Look for failed logins from it on those hosts, and for a success among them.",
    technique=("T1110.003", "Brute Force: Password Spraying"),
    subject="client",
    peer=None,
    fields=("proto", "src_ip", "dest_port"),
)
