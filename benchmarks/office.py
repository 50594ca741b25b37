"""Seeded flow records of an invented office. They have no names, so they are the harder case."""

import numpy as np
import polars as pl

from oddflow.traffic.protocols import ICMP, TCP, UDP
from tests.behaviour.flows import DAY, HOUR, beats, evenly, flows, together

RESOLVER, SERVER, MONITOR, BACKUP = "10.0.0.2", "10.0.0.3", "10.0.0.4", "10.0.0.5"
SITES = 20_000


def _working_hours(rng, count):
    by_day = rng.normal(13 * HOUR, 2.5 * HOUR, count) % DAY
    return np.where(rng.random(count) < 0.9, by_day, rng.uniform(0, DAY, count))


def _all_day(rng, period, jitter=0.01):
    times = beats(rng, int(DAY / period) + 1, period, jitter, -rng.uniform(0, period))
    return times[times < DAY]


def _browsing(rng, source, ipv6_source, sites, zeal):
    """Sittings of page loads, each of which opens a few connections to each of several sites."""
    sittings = _working_hours(rng, 1 + rng.poisson(12 * zeal))
    pages = [start + rng.lognormal(3, 1, 1 + rng.geometric(0.06)).cumsum() for start in sittings]
    homes = np.repeat(rng.zipf(1.15, len(pages)), [len(sitting) for sitting in pages])
    pages = np.concatenate(pages)
    parts = rng.geometric(0.15, len(pages))
    times = np.repeat(pages, parts) + rng.exponential(0.7, parts.sum())
    site = np.where(
        rng.random(len(times)) < 0.3, np.repeat(homes, parts), rng.zipf(1.15, len(times))
    )
    site %= SITES
    lookups = times[rng.random(len(times)) < 0.8] - 0.02
    made = [flows(lookups, source, RESOLVER, 53, UDP, app_proto="dns")]
    connections = rng.geometric(0.6, len(times))
    times = np.repeat(times, connections) + rng.exponential(0.1, connections.sum())
    site = np.repeat(site, connections)
    over_ipv6 = (site % 3 == 0) & (ipv6_source is not None)
    for chosen, sender, network in (
        (~over_ipv6, source, "20.0.0.0"),
        (over_ipv6, ipv6_source, "2001:db8:ffff::"),
    ):
        if sender:
            at = site[chosen]
            port = np.where(at % 11 == 5, 80, 443)
            made.append(flows(times[chosen], sender, (network, sites[at]), port, TCP, at % 37 != 9))
    return made


def _desktop(rng, index, sites, zeal):
    source = "10.0.1.0", 1 + index
    privacy = ("2001:db8:1::", rng.integers(1 << 62, 1 << 63)) if index % 2 else None
    made = _browsing(rng, source, privacy, sites, zeal * rng.lognormal(0, 0.3))
    clock, cloud = _all_day(rng, 1024), _all_day(rng, 120, 0.1)
    pool = rng.integers(1 << 24, size=4)[(clock // (6 * HOUR)).astype(int)]
    moving = rng.integers(250, size=24)[(cloud // HOUR).astype(int)]
    made += [
        flows(clock, source, ("129.0.0.0", pool), 123, UDP, app_proto="ntp"),
        flows(cloud, source, ("52.1.1.0", moving), 443),
        flows(_all_day(rng, 300), source, "52.2.2.2", 993),
        flows(_all_day(rng, 4 * HOUR), source, "52.3.3.3", 443),
        flows(_all_day(rng, 150), source, "224.0.0.251", 5353, UDP, False),
        flows(_all_day(rng, 720), source, "10.0.1.255", 138, UDP, False),
        flows(_all_day(rng, HOUR), source, "10.0.0.1", 67, UDP),
        flows(_working_hours(rng, rng.poisson(60 * zeal)), source, SERVER, 443),
        flows(_working_hours(rng, rng.poisson(20)), source, BACKUP, 445),
    ]
    start, odd_job = _working_hours(rng, 1)[0], rng.integers(12)
    if odd_job == 0:  # passive FTP
        ports = rng.integers(50_000, 60_000, 400)
        made.append(flows(start + rng.exponential(0.5, 400).cumsum(), source, "52.4.4.4", ports))
    elif odd_job == 1:  # traceroute
        ports = 33_434 + np.arange(45)
        made.append(flows(evenly(45, 5, start), source, "52.5.5.5", ports, UDP, False))
    elif odd_job == 2:  # a call tries each way to its peer
        peers = "80.0.0.0", rng.integers(1 << 24, size=6).repeat(3)
        ports = rng.integers(50_000, 60_000, 18)
        made.append(flows(evenly(18, 2, start), source, peers, ports, UDP, np.arange(18) == 17))
    return made


def _servers(rng, desktops):
    asked = _working_hours(rng, 700 * desktops)
    authorities = rng.zipf(1.2, len(asked)) % 5000
    visits = _working_hours(rng, 3000)
    visitors = "90.0.0.0", rng.integers(1 << 24, size=len(visits)).repeat(5)
    visits = visits.repeat(5) + rng.exponential(3, 5 * len(visits))
    devices = np.tile(np.arange(200), DAY // 300)
    rounds = np.arange(len(devices)) // 200 * 300 + devices * 0.2
    copies = 2 * HOUR + rng.exponential(1, rng.integers(500, 700)).cumsum()
    return [
        flows(asked, RESOLVER, ("150.0.0.0", authorities * 997), 53, UDP, authorities % 29 != 7),
        flows(visits, visitors, SERVER, 443),
        flows(rounds, MONITOR, ("10.0.9.0", devices), 161, UDP, devices % 8 != 0),
        flows(rounds + 1, MONITOR, ("10.0.9.0", devices), 8, ICMP, devices % 8 != 0),
        flows(_all_day(rng, 10), MONITOR, SERVER, 9100),
        flows(copies, SERVER, BACKUP, 22),
    ]


def office(seed, day, desktops=50):
    """One day. Each day has a tenth more desktops than the first, which that one never saw."""
    lasting, rng = np.random.default_rng(seed), np.random.default_rng([seed, day])
    # Sites crowd into a few hundred networks, as they do behind content delivery services.
    sites = lasting.zipf(1.3, SITES) % 60_000 * 4352 + lasting.integers(256, size=SITES)
    count = desktops + (desktops // 10 if day else 0)
    parts = _servers(rng, desktops)
    for index, zeal in enumerate(lasting.lognormal(0, 0.6, count)):
        parts += _desktop(rng, index, sites, zeal)
    return together(*parts).with_columns(
        pl.col("time_ns", "start_ns", "end_ns") + day * DAY * 10**9
    )
