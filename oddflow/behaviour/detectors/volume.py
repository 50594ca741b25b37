"""Volume: far more sent or fetched than usual, or a connection that lasts far longer."""

import polars as pl

from oddflow.behaviour import wording
from oddflow.behaviour.activity import INTERNAL
from oddflow.behaviour.detector import Detector, Measure, Role, Row, excess
from oddflow.behaviour.pairs import IS_PING, PAIRS

c = pl.col
SESSION_BYTES_A_SECOND = 20_000
FLOOD_BYTES_A_SECOND = 1e6  # with no answer
_SCOPES = [["peer", "service"], ["host", "direction", "service"], ["direction", "service"]]

# What comes back counts against what is sent, so that a call or a download's ACKs are no upload.
# The echo of data in a ping does not.
_SURPLUS = Measure(c("sent") - c("received") + c("ping_data"), floor=1e6, scopes=_SCOPES)
_IS_FLOOD = (c("received") == 0) & (c("sent") / (c("longest") + 1) > FLOOD_BYTES_A_SECOND)


def _describe_upload(row: Row) -> tuple[str, str | None]:
    text = f"sent {wording.size(row['sent'])} over {wording.service(row)} to {wording.peer(row)}"
    return text, f"it usually sends under {wording.size(row['usual'])}" if row["compared"] else None


UPLOAD = Detector(
    kind="upload",
    name="upload",
    role=Role.ATTACK,
    window=PAIRS,
    measure=_SURPLUS,
    score=lambda profiles: pl.when(~_IS_FLOOD).then(excess(_SURPLUS, 100)(profiles)),
    describe=_describe_upload,
    next_step="Ask the host's user what was sent, and check who owns the other end.",
    technique=("T1048", "Exfiltration Over Alternative Protocol"),
)

_RECEIVED = Measure(c("received"), floor=2e7, scopes=_SCOPES)


def _describe_download(row: Row) -> tuple[str, str | None]:
    text = (
        f"fetched {wording.size(row['received'])} over {wording.service(row)} "
        f"from {wording.peer(row)}"
    )
    return text, wording.usually(row, f"{wording.size(row['usual'])} in a day")


# Only at home is that someone's data. From the Internet it is a film or an update.
DOWNLOAD = Detector(
    kind="download",
    name="download",
    role=Role.CHANGE,
    window=PAIRS,
    measure=_RECEIVED,
    score=lambda profiles: pl.when(INTERNAL).then(excess(_RECEIVED, 100)(profiles)),
    describe=_describe_download,
    next_step="Check on the server what was read, and whether files were changed.",
    sign="upload",
    technique=("T1039", "Data from Network Shared Drive"),
)

_LONGEST = Measure(
    c("longest_in_use"), floor=60, scopes=_SCOPES, fallbacks=[["host", "direction"], ["direction"]]
)
# A call or a download lasts because it carries much, and ping lasts by design.
_IS_LIGHT = (SESSION_BYTES_A_SECOND * c("longest") / (c("sent") + c("received"))).clip(0, 1)
_IS_SESSION = _IS_LIGHT * ~IS_PING


def _describe_long(row: Row) -> tuple[str, str | None]:
    text = (
        f"kept a long connection open for {wording.duration(row['longest'])} "
        f"over {wording.service(row)} {wording.to_peer(row)}"
    )
    return text, wording.usually(row, wording.duration(row["usual"]))


LONG_CONNECTION = Detector(
    kind="long_connection",
    name="long_connection",
    role=Role.CHANGE,
    window=PAIRS,
    measure=_LONGEST,
    score=lambda profiles: excess(_LONGEST, factor=50)(profiles) * _IS_SESSION,
    describe=_describe_long,
    next_step="Find the program that holds the connection: a remote shell or a tunnel does this.",
    technique=("T1071", "Application Layer Protocol"),
)
