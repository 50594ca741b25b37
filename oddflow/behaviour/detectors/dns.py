"""DNS tunnels and generated names, by registered domain."""

import polars as pl

from oddflow.behaviour import wording
from oddflow.behaviour.detector import Detector, Measure, Role, Row, excess
from oddflow.behaviour.tables import HOUR
from oddflow.behaviour.windows import Window

c = pl.col
NXDOMAIN = 3
ORDINARY_LABEL_BYTES = 8  # of a name, below its domain
NEW_NAME_BYTES = 2  # however short a new name is, it carries something
_HAS_DOMAIN = c("lookup") & c("domain").is_not_null() & ~c("background")

# A tunnel needs a new name for each message, or caches would answer. Further questions in the same
# flow are taken to be like the one whose name is known.
_BELOW_DOMAIN = c("name").str.len_bytes().cast(pl.Int64) - c("domain").str.len_bytes()
_MORE_QUESTIONS = (c("packets") - 3 * c("flows")).clip(0) * c("answered")
_EXCESS_BYTES = (_BELOW_DOMAIN - ORDINARY_LABEL_BYTES).clip(0)
_DATA = _EXCESS_BYTES.clip(NEW_NAME_BYTES) * c("new_name") + _EXCESS_BYTES * _MORE_QUESTIONS
_NAME_BYTES = Measure(c("name_bytes"), floor=200, scopes=[["domain"]])


def _describe_tunnel(row: Row) -> tuple[str, str | None]:
    text = (
        f"may run a DNS tunnel: it put {wording.size(row['name_bytes'])} in {wording.span(row)} "
        f"into {row['questions']:,} lookups of ever new names below {row['domain']}"
    )
    return text, wording.usually(row, f"{wording.size(row['usual'])} in an hour")


TUNNEL = Detector(
    kind="dns_tunnel",
    name="dns_tunnel",
    role=Role.ATTACK,
    window=Window(
        "dns_domains",
        ["client", "domain"],
        HOUR,
        lambda _: _HAS_DOMAIN & (_DATA > 0),
        lambda _: {"name_bytes": _DATA, "questions": c("new_name") + _MORE_QUESTIONS},
    ),
    measure=_NAME_BYTES,
    score=excess(_NAME_BYTES, factor=10),
    describe=_describe_tunnel,
    next_step="Check who owns the domain, block it at the resolver, and find the program.",
    technique=("T1071.004", "Application Layer Protocol: DNS"),
    subject="client",
    peer="domain",
)

# People's names can be pronounced. A generated one often has a run that cannot.
# Hosting companies generate names too, but below a suffix of their own.
_LOOKS_GENERATED = c("domain").str.contains(r"^[^.]*[^aeiouy.-]{6}[^.]*\.[^.]+$")
_IS_SUSPECT = c("dns_rcode").eq_missing(NXDOMAIN) | _LOOKS_GENERATED
_DOMAINS = Measure(c("flows"), floor=3, scopes=[["client"], ["direction"]])


def _describe_generated(row: Row) -> tuple[str, str | None]:
    text = (
        f"looked up {row['flows']:,} domains in {wording.span(row)} that look generated or do not "
        f"exist, such as {row['domain']}"
    )
    return text, wording.usually(row, f"{row['usual']:,.0f} in an hour")


GENERATED_NAMES = Detector(
    kind="generated_names",
    name="dga",
    role=Role.ATTACK,
    window=Window(
        "dns_failures",
        ["client"],
        HOUR,
        lambda profiles: _HAS_DOMAIN & c("new_domain") & _IS_SUSPECT & ~profiles.knows("domain"),
    ),
    measure=_DOMAINS,
    score=excess(_DOMAINS, factor=8),
    describe=_describe_generated,
    next_step="Look for one of those names that did resolve, and for the connection after it.",
    technique=("T1568.002", "Dynamic Resolution: Domain Generation Algorithms"),
    subject="client",
    peer=None,
)
