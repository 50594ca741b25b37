"""All that the host detectors remember, as one record of fixed size.

Its memory is reserved at once but used only as rows are, so a small network costs little. Kernels
pass the record around as one pointer, which keeps them quick to call and to compile.
"""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.models.hosts.measures import MEASURES
from oddflow.traffic.heads import FLOW

MAX_STRANGERS = 1 << 16  # sources that have sent one flow
MAX_HOSTS = 1 << 18
MAX_CONTACTS = 1 << 20
MAX_TALLIES = 1 << 18
MAX_RHYTHMS = 1 << 17
MAX_NOTES = 1 << 19
MAX_CASES = 1 << 12

WAYS = 16  # slots in which a key can be
FIRST_SETS = 16
MINUTE_CELLS, HALF_HOUR_CELLS = 8, 4  # powers of two; flows may be 6 minutes out of order
KEPT_STARTS = 40
EXAMPLES = 3

ADDRESS = np.dtype(("<i8", 2))
# FLOW, with each address as two words.
WORDY_FLOW = np.dtype(
    [(name, ADDRESS if name.endswith("_ip") else FLOW[name]) for name in FLOW.names or ()],
    align=True,
)


def _record(**fields: Any) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


SLOT = _record(key="i8", row="i4", minute="u2", rank="u1")
TABLE = _record(start="i8", mask="i8", cap="i8", rows="i8", hours="i8")
HOST = _record(
    half_hour="i8",
    contacts="i4",
    claimed="u2",  # flows that led to its cases on single hosts and services
    reported="?",
)
CONTACT = _record(counted_ns="i8", starts=("i8", 2), flows="i4", kept="i4")
CELL = _record(first_ns="i8", counts=("u4", 2))
TALLY = _record(cells=(CELL, MINUTE_CELLS + HALF_HOUR_CELLS))
RHYTHM = _record(
    kept="i2",
    turn="i2",  # among the contacts that were found to poll its network, or 0
    untold="i4",  # flows that no case has yet
    beat_until_ns="i8",  # the end of the last beat that was reported
    starts=("i8", KEPT_STARTS),
)
# One fact about the baseline. Model folders hold these: a change needs a new notes.FORMAT.
NOTE = _record(
    kind="u1",
    ip_version="u1",  # 0 if it is true of any host
    shared="u1",  # several sources used the service
    rank="u1",
    service="<i4",
    address=ADDRESS,
    source=ADDRESS,
    peaks=("<f4", (2, 2)),  # by count and window
    margins=("<f4", 2),  # from a peak to a limit, by window
    period="<f4",  # seconds
    baseline_seconds="<f4",
)
# Why one flow is past a limit, or on a beat.
EVIDENCE = _record(
    score="f8",
    first_ns="i8",
    flows="i8",
    marked="i8",
    measure="i4",
    count="i4",
    window="i4",
    note="i4",  # the row of the habit that it was compared with
    period="f8",
    jitter="f8",
    is_novel="?",  # of the flow itself
    is_marked="?",
)
CASE = _record(
    pending="i8",  # flows since the last report
    reported_ns="i8",
    flows="i8",
    contacts="i8",
    marked="i8",
    first_ns="i8",
    last_ns="i8",
    shown="i8",  # examples since the last report
    evidence=(EVIDENCE, 1),  # the strongest so far
    usual=(NOTE, 1),  # arrays of one, since kernels can assign only elements
    examples=(WORDY_FLOW, EXAMPLES),
)

# The rows' name, type and cap, and the hours after which an unused one may be taken for another.
FOR_EVER = 0
_TABLES = (
    ("strangers", WORDY_FLOW, MAX_STRANGERS, 13),
    ("hosts", HOST, MAX_HOSTS, 25),
    ("contacts", CONTACT, MAX_CONTACTS, 13),
    ("tallies", TALLY, MAX_TALLIES, 2),
    ("rhythms", RHYTHM, MAX_RHYTHMS, 25),
    ("notes", NOTE, MAX_NOTES, FOR_EVER),
    ("cases", CASE, MAX_CASES, 25),
)
STATE = _record(
    seed="i8",
    learning="?",
    baseline_seconds="f8",
    beats=("i8", KEPT_STARTS),  # scratch
    gaps=("f8", KEPT_STARTS),  # scratch
    evidence=(EVIDENCE, MEASURES + 1),  # scratch
    **{f"{name}_table": TABLE for name, *_ in _TABLES},
    slots=(SLOT, sum(cap for _, _, cap, _ in _TABLES)),
    # Row 0 stays blank, and stands for none.
    **{name: (row, cap + 1) for name, row, cap, _ in _TABLES},
)


def new_state(seed: int, learning: bool) -> NDArray[Any]:
    """An array of one STATE."""
    # NumPy would ask for huge pages, which cost 2 MiB for each table's first row.
    state = np.frombuffer(mmap.mmap(-1, STATE.itemsize, access=mmap.ACCESS_COPY), STATE)
    state["seed"], state["learning"] = seed, learning
    start = 0
    for name, _, cap, hours in _TABLES:
        state[f"{name}_table"] = start, FIRST_SETS - 1, cap, 0, hours
        start += cap
    return state


def rows(state: NDArray[Any], name: str) -> NDArray[Any]:
    """A view of a table's rows in use."""
    used: NDArray[Any] = state[name][0, 1 : 1 + state[f"{name}_table"]["rows"][0]]
    return used


def clear(state: NDArray[Any], name: str) -> None:
    table = state[f"{name}_table"][0]
    state["slots"][0, table["start"] :][: (table["mask"] + 1) * WAYS] = 0
    table["mask"], table["rows"] = FIRST_SETS - 1, 0
