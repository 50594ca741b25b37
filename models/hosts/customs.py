"""Draws from the notes on single hosts what holds for their peers, and for whole services."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddflow.models.hosts.beacons import MANY
from oddflow.models.hosts.index import CROWD, PRECIOUS
from oddflow.models.hosts.measures import MARKED, NAMES, OPENED, PORT_CLASS, RECEIVED, WEB
from oddflow.models.hosts.notes import NEARBY, POLL, POLLED, POLLER, USED
from oddflow.models.hosts.state import NOTE
from oddflow.models.hosts.traits import HAS_PORTS, IPV4_24, IPV6_48
from oddflow.traffic.protocols import UDP

Notes = NDArray[Any]
# A peak is typical if so many hosts reached it, so that no attacker's is: a number, a share of the
# hosts that used the service, and a share of all hosts.
FEWEST_PEERS, SERVICE_SHARE, NETWORK_SHARE = 3, 0.25, 0.05
NTP = UDP << 16 | 123
SLOWEST_NTP_SECONDS = 2048


def _groups(*columns: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp]]:
    """Each group's first row and size, and each row's group."""
    table = np.column_stack(columns).astype(np.int64)
    keys = table.view(f"V{8 * table.shape[1]}").ravel()
    _, first, group, sizes = np.unique(keys, True, True, True)
    return first, sizes, group


def _peaks_at(notes: Notes, group: NDArray[np.intp], places: NDArray[np.intp]) -> NDArray[Any]:
    """The peaks at these places, when each kind of peak is sorted by group and highest first."""
    columns = notes["peaks"].reshape(len(notes), 4).T
    picked = [peaks[np.lexsort((-peaks, group))[places]] for peaks in columns]
    return np.column_stack(picked).reshape(len(places), 2, 2)


def _typical(peaks: Notes) -> Notes:
    first, sizes, group = _groups(peaks["kind"], peaks["service"])
    fewest = max(FEWEST_PEERS, NETWORK_SHARE * np.count_nonzero(peaks["kind"] == OPENED))
    peers = np.ceil(np.maximum(fewest, SERVICE_SHARE * sizes)).astype(np.intp)
    enough = sizes >= peers
    typical: Notes = peaks[first[enough]]
    typical["peaks"] = _peaks_at(peaks, group, (sizes.cumsum() - sizes + peers - 1)[enough])
    typical["ip_version"] = typical["address"] = 0
    return typical


def _of_networks(peaks: Notes, typical: Notes) -> Notes:
    """For a /64, the most that one of its privacy addresses did, in case it is back as another.

    What went unanswered is not handed on.
    """
    octets = np.ascontiguousarray(peaks["address"]).view(np.uint8)
    from_mac = (octets[:, 11] == 0xFF) & (octets[:, 12] == 0xFE)
    peaks = peaks[(peaks["ip_version"] == 6) & octets[:, 8:12].any(axis=1) & ~from_mac]
    first, sizes, group = _groups(peaks["kind"], peaks["service"], peaks["address"][:, 0])
    networks: Notes = peaks[first]
    networks["peaks"] = _peaks_at(peaks, group, sizes.cumsum() - sizes)
    networks["peaks"][:, MARKED] = networks["address"][:, 1] = 0
    # Nor should it get less than any other new host.
    both = np.concatenate([typical, networks], dtype=NOTE)
    first, _, group = _groups(both["kind"], both["service"])
    others = first[group[len(typical) :]]
    known = others < len(typical)
    networks["peaks"][known] = np.maximum(networks["peaks"][known], typical["peaks"][others[known]])
    return networks


def _moving(polls: Notes) -> Notes:
    """The networks in which one service was polled at more than one address."""
    nearby: Notes = polls[_groups(polls["service"], polls["address"])[0]]
    nearby["kind"] = NEARBY
    nearby["address"][:, 0] &= np.where(nearby["ip_version"] == 4, IPV4_24, IPV6_48)
    nearby["address"][:, 1] = 0
    _, sizes, group = _groups(nearby["service"], nearby["address"])
    return nearby[sizes[group] > 1]


def _pollers(polls: Notes) -> Notes:
    """Anything can hide in the web or DNS, so there a new address is always news."""
    proto, port = polls["service"] >> 16 & 0xFF, polls["service"] & 0xFFFF
    polls = polls[~(HAS_PORTS[proto] & np.isin(PORT_CLASS[port], (WEB, NAMES)))]
    first, sizes, _ = _groups(polls["service"], polls["source"])
    sources, hosts = polls[first], polls[first[sizes >= MANY]]
    hosts["address"] = hosts["source"]
    dests = polls[_groups(polls["service"], polls["address"])[0]]
    widespread = []
    for ends in (sources, dests):
        services, sizes = np.unique(ends["service"], return_counts=True)
        widespread.append(services[sizes >= MANY])
    everywhere = np.intersect1d(widespread[0], widespread[1])
    pollers = np.concatenate([hosts, _for_anyone(everywhere)], dtype=NOTE)
    pollers["kind"] = POLLER
    return pollers


def _for_anyone(services: NDArray[Any]) -> Notes:
    pollers = np.zeros(len(services), NOTE)
    pollers["kind"], pollers["service"] = POLLER, services
    return pollers


def with_customs(notes: Notes, baseline_seconds: float) -> Notes:
    """The notes that a watch looks up."""
    peaks = notes[(notes["kind"] < RECEIVED) & (notes["rank"] != CROWD)]
    polls = notes[notes["kind"] == POLL]
    polled = polls.copy()
    polled["kind"] = POLLED
    typical = _typical(peaks)
    drawn = [typical, _of_networks(peaks, typical), polled, _moving(polls), _pollers(polls)]
    # Clocks poll by nature, and pools hand out other addresses all the time.
    if baseline_seconds < SLOWEST_NTP_SECONDS or NTP in notes["service"][notes["kind"] == USED]:
        drawn.append(_for_anyone(np.array([NTP])))
    for part in drawn:
        part["rank"], part["shared"] = PRECIOUS, True
    return np.concatenate([*drawn, notes[notes["kind"] != POLL]], dtype=NOTE)
