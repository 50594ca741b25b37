"""A clock that only runs forward, made from packet times that do not.

The clock is the latest packet time, until that steps far back, as where captures are joined end
to end or two interfaces disagree. Such times form a *lane* that the clock runs ahead of by a fixed
amount. So a change of lane takes no time and ends no flow.
"""

from oddflow.traffic.jit import Record, Records, inline, kernel

NO_TIME = -1  # not 0, at which made-up captures often start
MAX_STEP_NS = 60 * 10**9  # a shorter step back is disorder, and the clock waits it out
LANES = 8

CLOCK_FIELDS = [
    ("now", "i8"),
    ("last_ns", "i8"),  # the last packet's time
    ("lane", "i8"),
    ("lanes_made", "i8"),
    ("ahead", "i8", LANES),  # of each lane's packet times; always 0 for the first
    ("told_ns", "i8"),  # the last time given without a packet
    ("told_now", "i8"),  # and the clock's reading for it
    ("stalled", "i8"),  # time that is known to have passed while the clock stood still
]


@inline
def _lane_for(clock: Record, time_ns: int) -> int:
    if time_ns >= clock.now - MAX_STEP_NS:
        return 0
    for lane in range(1, LANES):
        if abs(time_ns + clock.ahead[lane] - clock.now) <= MAX_STEP_NS:
            return lane
    if time_ns + clock.ahead[clock.lane] > clock.now:  # the link was silent
        return int(clock.lane)
    lane = 1 + clock.lanes_made % (LANES - 1)
    clock.ahead[lane] = clock.now - time_ns
    clock.lanes_made += 1
    return int(lane)


@inline
def tick(clock: Record, time_ns: int) -> None:
    if abs(time_ns + clock.ahead[clock.lane] - clock.now) > MAX_STEP_NS:
        clock.lane = _lane_for(clock, time_ns)
    clock.now = max(clock.now, time_ns + clock.ahead[clock.lane])


@kernel
def pass_time(states: Records, time_ns: int) -> None:
    """Like `tick`, with no packet.

    After a small step back, the clock stands until the time is made up. That may delay an idle
    time-out, as it would in a file, but must not delay a score: so it is counted apart.
    """
    clock = states[0]
    lane = clock.lane
    tick(clock, time_ns)
    if clock.now == clock.told_now and clock.lane == lane and clock.told_ns != NO_TIME:
        clock.stalled += min(max(time_ns - clock.told_ns, 0), MAX_STEP_NS)
    clock.told_ns, clock.told_now = time_ns, clock.now
