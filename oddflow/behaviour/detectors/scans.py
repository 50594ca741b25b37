"""Port scans and sweeps: a host tries many ports or addresses, and little comes of it."""

import polars as pl

from oddflow.behaviour import wording
from oddflow.behaviour.activity import INBOUND, INTERNAL
from oddflow.behaviour.detector import Detector, Measure, Role, Row, excess
from oddflow.behaviour.profiles import Profiles
from oddflow.behaviour.tables import HOUR
from oddflow.behaviour.windows import Window
from oddflow.traffic.protocols import UDP

c = pl.col
_TRACEROUTE = (c("proto") == UDP) & c("dest_port").is_between(33434, 33534)
_DISCOVERY = "T1046", "Network Service Discovery"


def _tries(profiles: Profiles) -> pl.Expr:
    return c("new_contact") & ~c("background") & ~_TRACEROUTE & ~profiles.is_usual_contact()


def _hosts_tried(profiles: Profiles) -> pl.Expr:
    """On the Internet, an address that was looked up by name is no guess."""
    return _tries(profiles) & (INTERNAL | INBOUND | c("name").is_null() | c("lookup"))


def _describe_scan(row: Row) -> tuple[str, str | None]:
    ports = wording.counted(row["flows"], f"{wording.protocol(row)} port")
    text = f"scanned {ports} of {row['dest_ip']} in {wording.span(row)}, {_failures(row)}"
    return text, wording.usually(row, f"{row['usual']:,.0f} closed ports in an hour")


def _describe_sweep(row: Row) -> tuple[str, str | None]:
    hosts = wording.counted(row["flows"], "host")
    text = f"swept {hosts} on {wording.port(row)} in {wording.span(row)}, {_failures(row)}"
    return text, wording.usually(row, f"{row['usual']:,.0f} such tries in an hour")


def _failures(row: Row) -> str:
    return f"{row['failed'] / max(row['flows'], 1):.0%} unanswered or refused"


_PORTS = Measure(c("failed"), floor=5, scopes=[["client"], ["direction"]])
PORT_SCAN = Detector(
    kind="port_scan",
    name="fan_out",
    role=Role.BLATANT,
    window=Window(
        "port_scans",
        ["client", "server", "proto"],
        HOUR,
        _tries,
        lambda _: {"failed": ~c("answered")},
        listed="dest_port",
        strays=8,
    ),
    measure=_PORTS,
    score=excess(_PORTS, factor=10),
    describe=_describe_scan,
    next_step="Find out who runs a scanner there, and what it did with the ports that answered.",
    technique=_DISCOVERY,
    subject="client",
    peer=None,
    fields=("proto", "src_ip", "dest_ip"),
)

# At home, a host that answers is half a try. On the Internet, where every browser reaches many
# hosts, it takes one back.
_ANSWERED = c("flows") - c("failed")
_HOSTS = Measure(
    c("failed") + c("at_home") / 2 - (_ANSWERED - c("at_home")),
    floor=4,
    scopes=[["client", "service"], ["direction", "service"]],
)
SWEEP = Detector(
    kind="sweep",
    name="fan_out",
    role=Role.BLATANT,
    window=Window(
        "sweeps",
        ["client", "proto", "dest_port"],
        HOUR,
        _hosts_tried,
        lambda _: {"failed": ~c("answered"), "at_home": c("answered") & (INTERNAL | INBOUND)},
        listed="dest_ip",
        strays=8,
    ),
    measure=_HOSTS,
    score=excess(_HOSTS, factor=10),
    describe=_describe_sweep,
    next_step="Find out who runs a scanner there, and what it did with the hosts that answered.",
    technique=_DISCOVERY,
    subject="client",
    peer=None,
    fields=("proto", "src_ip", "dest_port"),
)


def _describe_block(row: Row) -> tuple[str, str | None]:
    text = (
        f"scanned several ports of several hosts, such as {row['dest_ip']}: {row['flows']:,} "
        f"{wording.protocol(row)} tries in {wording.span(row)} were unanswered or refused"
    )
    return text, wording.usually(row, f"{row['usual']:,.0f} such tries in an hour")


_TRIES = Measure(c("flows"), floor=5, scopes=[["client"], ["direction"]])
_ENDS = {"port": c("dest_port"), "host": c("dest_ip").hash() % 2**32}
# A block scan is spread too thinly for either count. Its highest and lowest of each end differ.
_IS_SPREAD = pl.all_horizontal(c(f"high_{end}") != -c(f"low_{end}") for end in _ENDS)
BLOCK_SCAN = Detector(
    kind="block_scan",
    name="fan_out",
    role=Role.BLATANT,
    window=Window(
        "block_scans",
        ["client", "proto"],
        HOUR,
        lambda profiles: INTERNAL & ~c("answered") & _tries(profiles),
        maxima={f"high_{end}": value for end, value in _ENDS.items()}
        | {f"low_{end}": -value.cast(pl.Int64) for end, value in _ENDS.items()},
        listed="dest_ip",
    ),
    measure=_TRIES,
    score=lambda profiles: pl.when(_IS_SPREAD).then(excess(_TRIES, factor=20)(profiles)),
    describe=_describe_block,
    next_step=SWEEP.next_step,
    technique=_DISCOVERY,
    subject="client",
    peer=None,
    fields=("proto", "src_ip"),
)
