"""A clock that only runs forward, made from packet times that do not.

Captures are joined end to end, interfaces disagree, and a single time can be wild. Times that lie
within the idle time of each other form a *lane*. The clock runs as far as the furthest lane has
run, so a change of lane takes no time and ends no flow.
"""

from oddflow.traffic.jit import Record, inline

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
