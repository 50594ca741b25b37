"""Fan-out and rate."""

from pathlib import Path

import numpy as np
import pytest

from oddflow.captures import CaptureReader
from oddflow.models.hosts.watch import MAX_FINDINGS, HostWatch
from oddflow.traffic.heads import FLOW
from oddflow.traffic.options import TrafficOptions
from oddflow.traffic.protocols import ICMP, ICMPV6, TCP, UDP
from tests.hosts.office import (
    DAY,
    HOUR,
    MONITOR,
    SERVER,
    as_from_a_file,
    as_on_a_tap,
    between,
    evenly,
    flows,
    incidents,
    learn,
    spoofed,
    together,
    watch,
)

NOON = DAY + 12 * HOUR
DESKTOP, TARGET = "10.0.1.3", "10.0.0.9"


def scan(ports, seconds, start=NOON, source=DESKTOP):
    tried = 1 + np.random.default_rng(0).permutation(ports)
    return flows(evenly(ports, seconds, start), source, TARGET, tried, TCP, False)


def only(found):
    """The subject, the flows and the last finding of the one incident."""
    ((subject, reports),) = incidents(found).items()
    return subject, sum(one.flows for one in reports), reports[-1]


@pytest.mark.parametrize("order", [as_on_a_tap, as_from_a_file])
def test_another_day_at_the_office_is_quiet(habits, today, rng, order):
    arriving = order(today, rng) if order is as_from_a_file else order(today)
    assert watch(habits, arriving) == []


def test_the_demo_captures_are_quiet():
    normal, suspect = (
        together(*(heads.flows for heads in CaptureReader([path], TrafficOptions())))
        for name in ("normal", "suspect")
        for path in [Path(__file__).parents[2] / "samples" / f"{name}.pcap.gz"]
    )
    assert watch(learn(normal[:1000]), together(normal[1000:], suspect)) == []


def test_a_tap_that_hears_one_side_is_quiet_and_still_sees_a_scan(yesterday, today):
    days = yesterday.copy(), today.copy()
    for day in days:
        day["answered"] = 0
    subject, _, _ = only(watch(learn(days[0]), together(days[1], scan(500, 5))))
    assert subject == ("fan_out", DESKTOP, TARGET, TCP, None)


@pytest.mark.parametrize("batch", [1, 700, 16_000])
@pytest.mark.parametrize("seconds", [0.2, 300])
def test_a_scan_is_one_incident_whose_flows_add_up(habits, seconds, batch):
    found = watch(habits, as_on_a_tap(scan(10_000, seconds)), batch)
    subject, count, last = only(found)
    assert (subject, count) == (("fan_out", DESKTOP, TARGET, TCP, None), 10_000)
    assert last.score >= 10
    assert last.text.startswith(f"tried 10,000 ports of {TARGET} in ")
    assert last.last_ns - last.first_ns == pytest.approx(seconds * 1e9, rel=0.01)
    assert len(found) < 200
    assert all(one.examples.dtype == FLOW and 1 <= len(one.examples) <= 3 for one in found)


def test_a_scan_is_reported_at_once_and_its_tail_with_later_traffic(habits):
    watcher, probes = HostWatch(habits), scan(1000, 1)
    assert watcher.observe(probes[:12]) == []
    assert [one.flows for one in watcher.observe(probes[12:13])] == [13]
    assert [one.flows for one in watcher.observe(probes[13:900])] == [887]
    assert watcher.observe(probes[900:950]) == []
    assert [one.flows for one in watcher.observe(flows([NOON + 5], SERVER, TARGET, 80))] == [50]
    assert watcher.observe(probes[950:]) == []
    assert [one.flows for one in watcher.observe(probes[:0])] == [50]


def test_a_second_scan_of_the_same_ports_adds_flows_but_no_ports(habits):
    _, count, last = only(watch(habits, together(scan(1000, 1), scan(1000, 1, NOON + 600))))
    assert count == 2000
    assert "1,000 ports" in last.text


@pytest.mark.parametrize(
    ("source", "network", "step", "port", "proto", "alive", "seconds"),
    [
        (DESKTOP, "10.0.7.0", 1, 445, TCP, 0, 2),
        (DESKTOP, "10.0.7.0", 1, 443, TCP, 0, 1800),
        (DESKTOP, "10.0.7.0", 1, 8, ICMP, 1, 2),
        (DESKTOP, "99.0.0.0", 70_001, 5060, UDP, 0, 600),
        ("2001:db8:1::66", "2001:db8:7::", 1, 128, ICMPV6, 0, 60),
    ],
)
def test_sweeps_among_other_traffic(
    habits, today, source, network, step, port, proto, alive, seconds
):
    targets = network, np.arange(200) * step
    sweep = flows(evenly(200, seconds, NOON), source, targets, port, proto, alive)
    around = between(today, NOON - HOUR, NOON + HOUR)
    subject, count, _ = only(watch(habits, together(around, sweep)))
    assert subject == ("fan_out", source, None, proto, port if proto in (TCP, UDP) else None)
    assert count == pytest.approx(200, abs=10)


@pytest.mark.parametrize("by_host", [False, True])
@pytest.mark.parametrize(("hosts", "ports"), [(100, 500), (20, 100), (14, 14)])
def test_a_scan_of_many_ports_on_many_hosts_is_a_few_incidents(habits, hosts, ports, by_host):
    probe = np.arange(hosts * ports)
    host, port = divmod(probe, ports) if by_host else divmod(probe, hosts)[::-1]
    is_open = (port == 79) & (host % 2 == 0)
    times = evenly(len(probe), 60, NOON)
    found = watch(habits, flows(times, DESKTOP, ("10.0.7.0", host), 1 + port, TCP, is_open))
    assert len(incidents(found)) <= 6
    assert sum(one.flows for one in found) == pytest.approx(len(probe), rel=0.02)


def test_the_words_for_a_flood_count_every_flow(habits):
    times = evenly(8000, 8, NOON)
    alone = watch(habits, flows(times, DESKTOP, "10.0.7.1", 80, TCP, False))
    assert "8,000 flows to 10.0.7.1 on TCP port 80 in 8 s, 100% unanswered" in alone[-1].text
    bots = watch(habits, flows(times, ("90.0.0.0", np.arange(8000) % 40), "10.0.7.1", 80))
    assert "8,000 flows in 8 s, 40 of them first contacts" in bots[-1].text


def test_replies_errors_and_streams_are_no_scans():
    times, many = evenly(200, 10), np.arange(200)
    made = together(
        flows(times, SERVER, DESKTOP, 50_000 + many, UDP, False, src_port=53),
        flows(times, "10.0.0.1", ("10.0.1.0", many), 3, ICMP, False),
        flows(times, "10.0.0.7", TARGET, 16_384 + many, UDP, False, packets=8),
        flows(times, "fe80::1", ("ff02::1:ff00:0", many), 135, ICMPV6, False),
    )
    assert watch({}, made) == []


def test_a_habit_belongs_to_its_host(habits, today):
    rounds = between(today, NOON, NOON + 600)
    rounds = rounds[rounds["dest_port"] == 161]
    assert watch(habits, rounds) == []
    rounds["src_ip"][:, 3] = 77
    assert only(watch(habits, rounds))[0] == ("fan_out", "10.0.0.77", None, UDP, 161)
    wider = flows(evenly(5000, 60, NOON), MONITOR, ("10.1.0.0", np.arange(5000)), 161, UDP, False)
    assert "usually at most 25 unanswered" in only(watch(habits, wider))[2].text


def test_password_guessing_is_counted_and_ends(habits, rng):
    guesses = flows(NOON + rng.uniform(0, 200, 400), DESKTOP, SERVER, 22)
    login = flows([NOON + 900], DESKTOP, SERVER, 22)
    subject, count, last = only(watch(habits, together(guesses, login)))
    assert (subject, count) == (("rate", DESKTOP, SERVER, TCP, 22), 400)
    assert 6 <= last.score < 10


def test_a_source_that_opens_too_much_of_everything(habits, rng):
    sites = "20.0.0.0", rng.integers(500, size=20_000) * 999
    made = flows(evenly(20_000, 60, NOON), DESKTOP, sites, 443)
    assert only(watch(habits, made))[:2] == (("rate", DESKTOP, None, None, None), 20_000)


@pytest.mark.parametrize("sources", [3000, 1 << 30])
def test_a_spoofed_flood_names_only_its_target(habits, rng, sources):
    made = spoofed(rng, evenly(100_000, 30, NOON), sources=sources)
    subject, count, last = only(watch(habits, made))
    assert (subject, count) == (("rate", None, SERVER, None, None), 100_000)
    assert last.score >= 10


def test_late_flows_count_in_their_own_minute(habits, rng):
    steady = flows(NOON + rng.uniform(0, 360, 600), DESKTOP, TARGET, 9000)
    assert watch(habits, steady) == []
    burst = flows(NOON + rng.uniform(0, 20, 400), DESKTOP, TARGET, 9000)
    assert only(watch(habits, np.concatenate([steady, burst], dtype=FLOW)))[0][0] == "rate"


@pytest.mark.parametrize("wild_ns", [-(2**63), -1, 0, 2**62, 2**63 - 1])
def test_a_wild_time_blinds_nothing(habits, wild_ns):
    made = scan(1000, 5)
    made["start_ns"][[0, 5, 500]] = wild_ns
    _, count, last = only(watch(habits, made, 100))
    assert count >= 1000 - 3 * 13  # at worst, each starts the count again
    assert 0 < last.last_ns - last.first_ns <= 5e9


@pytest.mark.parametrize("jump", [-400 * DAY, -2 * HOUR, 400 * DAY])
def test_a_file_of_another_date_starts_anew(habits, jump):
    watcher = HostWatch(habits)
    for start in (NOON, NOON + jump):
        _, count, last = only(watch(watcher, scan(1000, 5, start)))
        assert (count, last.first_ns) == (1000, scan(1, 1, start)["start_ns"][0])


def test_findings_come_in_bounded_numbers_and_none_is_lost(habits):
    scans = together(*(scan(30, 1, source=("10.9.0.0", at)) for at in range(150)))
    scans["dest_ip"] = scans["src_ip"] + np.eye(16, dtype=np.uint8)[0]
    watcher = HostWatch(habits)
    first = watcher.observe(scans)
    assert len(first) == MAX_FINDINGS
    assert [one.flows for one in first + watch(watcher, scans[:0])] == [30] * 150


def test_counts_outlive_a_change_of_habits(habits):
    probes = scan(20, 1)
    watcher = HostWatch({})
    assert watcher.observe(probes[:10]) == []
    assert only(watch(watcher.with_habits(habits), probes[10:]))[1] == 20
