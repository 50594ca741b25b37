"""A clock that only runs forward, made from packet times that do not.

Captures are joined end to end, interfaces disagree, and a single time can be wild. Times that lie
within the idle time of each other form a *lane*. The clock runs as far as the furthest lane has
run, so a change of lane takes no time and ends no flow.
"""

from oddflow.traffic.jit import Record, Records, inline, kernel

LANES = 8
NO_TIME = -1  # not 0, at which made-up captures often start

CLOCK_FIELDS = [
    ("now", "i8"),
    ("last_ns", "i8"),  # the last packet's time, and its interface
    ("interface", "i8"),
    ("lane", "i8"),
    ("lanes_made", "i8"),
    ("lane_ns", "i8", LANES),  # the latest packet time in each lane
    ("lane_now", "i8", LANES),  # and the clock's reading for it
    ("told_ns", "i8"),  # the last time given without a packet
    ("told_now", "i8"),  # and the clock's reading for it
    ("stalled", "i8"),  # time that is known to have passed while the clock stood still
]


@inline
def tick(clock: Record, time_ns: int, interface: int, idle_ns: int) -> bool:
    """Returns whether the link seems to have been silent for longer than the idle time."""
    lane, silent = clock.lane, False
    if abs(time_ns - clock.lane_ns[lane]) > idle_ns:
        lane = 0
        while lane < LANES and abs(time_ns - clock.lane_ns[lane]) > idle_ns:
            lane += 1
        if lane == LANES:
            silent = NO_TIME < clock.last_ns < time_ns and interface == clock.interface
            clock.lanes_made += 1
            lane = clock.lanes_made % LANES
            clock.lane_ns[lane], clock.lane_now[lane] = time_ns, clock.now
        clock.lane = lane
        clock.lane_now[lane] = max(clock.lane_now[lane], clock.now - idle_ns)
    if time_ns > clock.lane_ns[lane]:
        clock.lane_now[lane] += time_ns - clock.lane_ns[lane]
        clock.lane_ns[lane] = time_ns
        clock.now = max(clock.now, clock.lane_now[lane])
    clock.last_ns, clock.interface = time_ns, interface
    return silent


@kernel
def pass_time(states: Records, time_ns: int, idle_ns: int) -> bool:
    """Like `tick`, with no packet.

    After a small step back, the clock stands until the time is made up. That may delay an idle
    time-out, as it would in a file, but must not delay a first score: so it is counted apart.
    """
    clock = states[0]
    last_ns, lane = clock.last_ns, clock.lane
    silent = tick(clock, time_ns, clock.interface, idle_ns)
    if clock.now == clock.told_now and clock.lane == lane and clock.told_ns != NO_TIME:
        clock.stalled += min(max(time_ns - clock.told_ns, 0), idle_ns)
    clock.last_ns, clock.told_ns, clock.told_now = last_ns, time_ns, clock.now
    return silent
