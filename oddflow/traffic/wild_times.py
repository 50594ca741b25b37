"""Finds packets whose time is wrong, before it can move the clock and date everything after it.

A jump in time is a silence, or the start of another capture, unless one of the next few packets
jumps back again. The packets between then take the time of the one before them. So the packets
after a jump wait until enough have followed, whichever way the input is cut.
"""

import numpy as np

from oddflow.traffic.clock import MAX_STEP_NS, NO_TIME
from oddflow.traffic.jit import Bytes, Record, Records, inline, kernel

LOOKAHEAD = 16  # packets
MAX_SILENCE_NS = 365 * 86_400 * 10**9  # that one packet can prove, with none after it
# Capture programs take turns among their interfaces, which disorders packets by less than this.
MIN_SKEW_NS = 2 * 10**9
MIN_SKEWED_STEPS = 10
_BELIEVED, _WILD, _UNDECIDED = range(3)

_STATE = np.dtype(
    [
        (name, "i8")
        for name in (
            *("last_ns", "wild"),  # the last time that was believed; the packets that were not
            *("given_ns", "interface"),  # of the last packet, as it came
            *("skewed_steps", "skew_ns", "fast", "slow"),  # steps back between two interfaces
        )
    ]
)


@inline
def _judge(last_ns: int, frames: Records, at: int, final: bool) -> int:
    """Of the jump from `last_ns` to the time of `frames[at]`."""
    before = frames[at].time_ns
    half = abs(before - last_ns) // 2
    for later in range(at + 1, min(at + 1 + LOOKAHEAD, len(frames))):
        time_ns = frames[later].time_ns
        if time_ns != NO_TIME:
            if abs(time_ns - last_ns) < half < abs(time_ns - before):
                return _WILD
            before = time_ns
    if at + LOOKAHEAD >= len(frames) and not final:
        return _UNDECIDED
    alone = at + 1 == len(frames) and frames[at].time_ns - last_ns > MAX_SILENCE_NS
    return _WILD if alone else _BELIEVED


@inline
def _start(frames: Records, at: int, final: bool) -> int:
    """The time at which a stream starts: its first packet's, unless the next two are far behind."""
    first_ns = int(frames[at].time_ns)
    for later in range(at + 1, at + 3):
        if later == len(frames):
            return first_ns if final else NO_TIME
        if not NO_TIME < frames[later].time_ns < first_ns - MAX_STEP_NS:
            return first_ns
    return int(frames[at + 1].time_ns)


@inline
def _note_skew(state: Record, frame: Record) -> None:
    if frame.interface != state.interface and state.given_ns - frame.time_ns > MIN_SKEW_NS:
        state.skewed_steps += 1
        state.skew_ns = state.given_ns - frame.time_ns
        state.fast, state.slow = state.interface, frame.interface
    state.given_ns, state.interface = frame.time_ns, frame.interface


@kernel
def _mend(states: Records, frames: Records, final: bool) -> int:
    """Returns how many frames are settled. With `final`, all are."""
    state = states[0]
    for at in range(len(frames)):
        frame, last_ns = frames[at], state.last_ns
        if frame.time_ns == NO_TIME:
            continue
        if last_ns == NO_TIME:
            last_ns = _start(frames, at, final)
            if last_ns == NO_TIME:
                return at
        verdict = _BELIEVED
        if abs(frame.time_ns - last_ns) > MAX_STEP_NS:
            verdict = _judge(last_ns, frames, at, final)
        if verdict == _UNDECIDED:
            return at
        _note_skew(state, frame)
        if verdict == _WILD:
            frame.time_ns = last_ns
            state.wild += 1
        state.last_ns = frame.time_ns
    return len(frames)


def _joined(*batches: tuple[Bytes, Records]) -> tuple[Bytes, Records]:
    """A copy of these frames, with a read-only buffer of their own."""
    frames = np.concatenate([frames for _, frames in batches], dtype=batches[0][1].dtype)
    parts = [
        data[at : at + size].data
        for data, some in batches
        for at, size in some[["at", "captured"]].tolist()
    ]
    frames["at"] = np.cumsum(frames["captured"], dtype=np.int64) - frames["captured"]
    return np.frombuffer(b"".join(parts), np.uint8), frames


class TimeFilter:
    def __init__(self) -> None:
        self._state = np.zeros(1, _STATE)
        self._state["last_ns"] = NO_TIME
        self._held: tuple[Bytes, Records] | None = None

    def settle(self, data: Bytes, frames: Records) -> tuple[Bytes, Records]:
        """Takes FRAMEs, and gives those whose times are now settled. It may change `frames`."""
        if self._held:
            data, frames = _joined(self._held, (data, frames))
        count = _mend(self._state, frames, False)
        self._held = _joined((data, frames[count:])) if count < len(frames) else None
        return data, frames[:count]

    def release(self) -> tuple[Bytes, Records] | None:
        """The frames that wait, when no more will come soon."""
        held, self._held = self._held, None
        if held:
            _mend(self._state, held[1], True)
        return held

    def advance(self, time_ns: int) -> None:
        self._state["last_ns"] = time_ns

    @property
    def waiting(self) -> int:
        return len(self._held[1]) if self._held else 0

    def last_waiting_ns(self) -> int:
        """The time that `release` would give the last frame, or NO_TIME if none waits."""
        if not self._held:
            return NO_TIME
        state = self._state.copy()
        _mend(state, self._held[1].copy(), True)
        return int(state["last_ns"][0])

    def warning(self) -> str | None:
        state = self._state[0]
        if state["skewed_steps"] >= MIN_SKEWED_STEPS:
            return (
                f"the clock of interface {state['fast']} is {state['skew_ns'] / 1e9:,.0f} s ahead"
                f" of that of interface {state['slow']}, so flows that use both may look odd;"
                " capture both with one clock"
            )
        if wild := state["wild"]:
            return f"packets with a wild time, which took that of the packet before: {wild:,}"
        return None
