"""What is counted for each host, and how much of it is never remarkable."""

import numpy as np

SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE

# From the most specific to the most general: the first that is past its limit takes a flow.
# The first four count contacts (source, destination, protocol, port) that are new in the hour.
PORTS = 0  # of one destination, by one source
SUBNET = 1  # hosts of one /24 or /112, by one source on one service
HOSTS = 2  # anywhere, by one source on one service
SCATTER = 3  # any hosts and ports, by one source
REPEATS = 4  # flows of one contact
OPENED = 5  # flows from one source
RECEIVED = 6  # flows to one destination
MEASURES = 7
BEACON = MEASURES  # a kind of case, but no count

# Each measure has two counts. The marked flows are those without an answer, or for RECEIVED those
# of a new contact.
ALL, MARKED = range(2)
# A window is two neighbouring cells, so that the edge of a cell cannot cut a burst in half.
SHORT, LONG = range(2)
CELL_NS = np.array([MINUTE, 30 * MINUTE])
WINDOW_SECONDS = 2 * CELL_NS // SECOND

PLAIN, WEB, NAMES, LOGIN = range(4)
PORT_CLASS = np.full(1 << 16, PLAIN, np.uint8)
PORT_CLASS[[80, 443, 3128, 8080, 8443]] = WEB
PORT_CLASS[[53, 853]] = NAMES
PORT_CLASS[[21, 22, 23, 110, 143, 445, 993, 995, 1433, 3306, 3389, 5432, 5900, 5985]] = LOGIN

# By measure, class of port, count and window: more than a desktop does on a busy day. No limit is
# lower, however little the baseline saw.
_NEVER = (np.inf, np.inf)
FLOORS = np.empty((MEASURES, LOGIN + 1, 2, 2))
FLOORS[PORTS] = (40, 60), (12, 24)
FLOORS[SUBNET] = (40, 64), (12, 24)
FLOORS[SUBNET, WEB] = (64, 128), (16, 32)
FLOORS[HOSTS] = (100, 300), (24, 48)
# Browsers and resolvers go unanswered too, when the uplink is down or the tap hears one side.
FLOORS[HOSTS, WEB] = FLOORS[HOSTS, NAMES] = (600, 3000), (150, 600)
FLOORS[SCATTER] = _NEVER, (50, 150)
FLOORS[REPEATS] = (300, 3000), _NEVER
FLOORS[REPEATS, NAMES] = (1500, 15_000), _NEVER
FLOORS[REPEATS, LOGIN] = (30, 150), _NEVER
FLOORS[OPENED] = (2500, 25_000), _NEVER
FLOORS[RECEIVED] = (2500, 25_000), (500, 5000)

# What other hosts do raises a host's limit to at most this many floors.
PEER_LIFT = 4

LOWEST_SCORE, HIGHEST_SCORE = 3.0, 15.0
# Points for each doubling past the limit. A scan is blatant at 70 limits and a flood at 25.
FAN_OUT_SLOPE, RATE_SLOPE = 1.15, 1.5
