"""New relationships: who talks to whom, on which service, for the first time.

Something new is more of a sign where little ever is: a camera that knows three servers, or a plant
that speaks two protocols.
"""

import polars as pl

from oddflow.behaviour import wording
from oddflow.behaviour.activity import INTERNAL, OUTBOUND
from oddflow.behaviour.detector import Detector, Role, Row
from oddflow.behaviour.pairs import PAIRS
from oddflow.behaviour.profiles import Profiles
from oddflow.behaviour.windows import Columns
from oddflow.traffic.protocols import TCP

c = pl.col
SYSTEM_PORTS = 1024
_CONVERSED = c("conversations") > 0
_TRIED = _CONVERSED | (c("flows") >= 3)


def _is_renumbered(profiles: Profiles) -> pl.Expr:
    """A stranger has taken over from a service's only poller, which has been silent since."""
    return (c("owner_heard_ns") <= c("first_ns")).fill_null(False) & profiles.is_polled()


def _of_the_ends(profiles: Profiles) -> Columns:
    return {
        "users": profiles.count("client", by=("server", "service"), where="served"),
        "only_a_client": profiles.knows(client="server")
        & ~profiles.knows("server", where="served"),
        "only_a_server": profiles.knows(server="client", where="served")
        & ~profiles.knows("client", where="served"),
        "owner_name": profiles.name_of("owner"),
    }


def _first_use(profiles: Profiles) -> pl.Expr:
    users, only_a_client, only_a_server, _ = _of_the_ends(profiles).values()
    share = users / max(profiles.hosts - 1, 1)
    # A server may call its client back, but on a port that the client has just picked.
    may_be_expected = _knows_server(profiles) & ~(only_a_client & (c("dest_port") < SYSTEM_PORTS))
    strength = (
        pl.when(users > 0)  # the fewer hosts use it, the more it is theirs alone
        .then((6.5 / users.sqrt() + 2 * only_a_server) * (2 - 2 * share).clip(0, 1))
        .when(may_be_expected)
        .then(3)
        .when(only_a_client)  # the more of it the baseline saw, the surer that is
        .then((4 + 3 * (1 + profiles.peers_of_server()).log10()).clip(0, 7))
        .when(profiles.knows("server", where="served"))
        .then(4)
        .otherwise(3)
    )
    # A session says most. A datagram or a refusal says less, and an unanswered datagram nothing.
    is_tcp = c("proto") == TCP
    weight = pl.when(is_tcp & _CONVERSED).then(1).when(is_tcp | _CONVERSED).then(0.4)
    is_new = ~profiles.knows("client", "server", "service") & ~_is_renumbered(profiles)
    return pl.when(INTERNAL & is_new & _is_oriented(profiles)).then(strength * weight)


def _is_oriented(profiles: Profiles) -> pl.Expr:
    """A flow that was met in mid-stream may be a known one, with its ends swapped."""
    return (c("openings") > 0) | ~profiles.knows(client="server", server="client")


def _knows_server(profiles: Profiles) -> pl.Expr:
    """The two hosts already talk, in either direction."""
    return profiles.knows("client", "server", where="served") | profiles.knows(
        client="server", server="client", where="served"
    )


def _describe_first_use(row: Row) -> tuple[str, str | None]:
    verb = "used" if row["conversations"] else "tried"
    text = f"{verb} {wording.service(row)} for the first time on {wording.peer(row)}"
    if row["only_a_server"]:
        text += ", though it had only ever served"
    if row["owner"]:
        return text, f"only {row['owner_name'] or row['owner']} used that service there"
    if row["users"]:
        return text, f"only {wording.counted(row['users'], 'other host')} used that service there"
    if row["only_a_client"]:
        return text, "that host had never served anything"
    return text, f"{wording.nobody(row)} used that service there"


FIRST_USE = Detector(
    kind="first_use",
    name="relationship",
    role=Role.CHANGE,
    window=PAIRS,
    score=_first_use,
    facts=_of_the_ends,
    describe=_describe_first_use,
    next_step="Check who logged in on the server at that time, and whether they should have.",
    technique=("T1021", "Remote Services"),
)


def _new_peer(profiles: Profiles) -> pl.Expr:
    """A new domain on a known CDN is new. With no name, a neighbour of a known server is not."""
    is_nameless = c("domain").is_null() | c("lookup")
    # A connection that was open before the capture began has lost its name.
    may_be_usual = (c("openings") == 0) & profiles.knows("host", "direction", "service")
    is_near = profiles.knows("network", "service")
    is_known = profiles.knows("peer") | (OUTBOUND & profiles.knows(peer="server"))
    is_known |= is_nameless & (is_near | may_be_usual)
    peers = profiles.peers_of_host()
    peers = pl.when(profiles.knows("host")).then(peers).otherwise(profiles.usual_peers)
    return pl.when(~INTERNAL & _TRIED & ~is_known & _is_oriented(profiles)).then(
        3.5 - (1 + peers).log10()
    )


def _talked(row: Row) -> str:
    verb = "was reached from outside by" if row["direction"] == "inbound" else "talked to"
    return f"{verb} {wording.peer(row)} over {wording.service(row)}"


NEW_PEER = Detector(
    kind="new_peer",
    name="new_destination",
    role=Role.CONTEXT,
    window=PAIRS,
    score=_new_peer,
    describe=lambda row: (
        _talked(row),
        f"{wording.nobody(row)} used that "
        + ("domain" if row["peer"] == row["domain"] else "address"),
    ),
    next_step="Check the age and the owner of that domain or address.",
)


def _new_service(profiles: Profiles) -> pl.Expr:
    services = profiles.count("service", by=("direction",)) + profiles.services / 10
    with_peer = profiles.count("service", by=("host", "peer"))  # some take a new port each time
    is_new = ~profiles.knows("direction", "service") & ~(INTERNAL & _knows_server(profiles))
    strength = (4.5 - 1.2 * (2 + services).log10()) / (1 + with_peer)
    weight = pl.when(c("proto") == TCP).then(1).otherwise(0.5)  # such as a ping, a clock or a call
    return pl.when(_TRIED & is_new & (c("openings") > 0)).then(strength * weight)


NEW_SERVICE = Detector(
    kind="new_service",
    name="new_service",
    role=Role.CONTEXT,
    window=PAIRS,
    score=_new_service,
    describe=lambda row: (
        _talked(row),
        f"{wording.nobody(row)} {row['direction']} traffic on {wording.port(row)}",
    ),
    next_step="Find out which program uses that port.",
    technique=("T1571", "Non-Standard Port"),
)

NEW_DEVICE = Detector(
    kind="new_device",
    name="new_device",
    role=Role.CONTEXT,
    window=PAIRS,
    # IPv6 hosts take new addresses every day.
    score=lambda profiles: pl.when(
        INTERNAL
        & profiles.is_stranger()
        & ~_is_renumbered(profiles)
        & ~c("src_ip").str.contains(":")
    ).then(2.0),
    describe=lambda row: ("is a new device", "the baseline never saw it"),
    next_step="Check that the device belongs on this network.",
    technique=("T1200", "Hardware Additions"),
    peer=None,
    fields=("src_ip",),
)
