"""A small office as flow records: ten workstations, an admin, three servers and a few sites."""

from functools import cache

import numpy as np

from oddflow.traffic.protocols import UDP
from tests.behaviour.flows import DAY, HOUR, beats, flows, learn, together

RESOLVER, FILES, BACKUP, ADMIN = "10.0.0.2", "10.0.0.3", "10.0.0.4", "10.0.0.9"
WS = [f"10.0.1.{number}" for number in range(10)]
SITES = {f"www.site{number}.example": f"198.51.100.{number}" for number in range(12)}
MAIL, OUTSIDE = "198.51.100.99", "203.0.113.66"
NOON = DAY + 12 * HOUR  # of the day after the baseline


def tls(times, source, dest, name, **columns):
    return flows(times, source, dest, 443, app_proto="tls", name=name, **columns)


def lookups(times, source, names, **columns):
    return flows(times, source, RESOLVER, 53, UDP, app_proto="dns", name=names, **columns)


def lease(time, ip, mac, name):
    return flows([time], ip, "10.0.0.1", 67, UDP, lease_ip=ip, lease_mac=mac, lease_name=name)


def work(host, start, seconds=4 * HOUR, mail=MAIL):
    rng = np.random.default_rng([int(start), *map(int, host.split("."))])
    parts = [
        tls(beats(rng, seconds // 60, 60, 0.01, start), host, mail, "mail.example"),
        flows(start + rng.uniform(0, seconds, 20), host, FILES, 445, app_proto="smb"),
    ]
    for name, address in SITES.items():
        times = start + rng.uniform(0, seconds, 4)
        parts += [lookups(times, host, name), tls(times + 0.01, host, address, name)]
    return together(*parts)


@cache
def baseline():
    start = 8 * HOUR
    logins = start + np.random.default_rng(0).uniform(0, 4 * HOUR, 8)
    return together(
        *(lease(start, ip, f"02:00:00:00:00:0{n}", f"ws{n}") for n, ip in enumerate(WS)),
        *(work(host, start) for host in (*WS, ADMIN)),
        flows(logins, ADMIN, BACKUP, 22, app_proto="ssh"),
    )


@cache
def known():
    return learn(baseline())


def scan(source, ports, start=NOON, seconds=5, dest=FILES, **columns):
    times = start + np.arange(len(ports)) * seconds / len(ports)
    return flows(times, source, dest, np.array(ports), answered=False, **columns)


def upload(source, start=NOON, size=200_000_000, name="up.example.net", dest=OUTSIDE):
    return tls([start], source, dest, name, seconds=30, bytes_toserver=size)


def tunnel(source, start=NOON, queries=150):
    names = [f"{np.random.default_rng(n).bytes(24).hex()}.t.example.org" for n in range(queries)]
    return lookups(start + np.random.default_rng(1).uniform(0, 120, queries), source, names)
