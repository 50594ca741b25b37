"""Severity, and the number of alerts. Days pass on a made-up clock."""

import numpy as np
import pytest

from oddflow.addresses import HomeNet
from oddflow.service.monitor.alerts.level import Level
from oddflow.service.monitor.alerts.options import AlertOptions
from oddflow.service.monitor.alerts.severity import damped
from oddflow.settings import SettingsError
from tests.alerts.scenes import HOST, OUTSIDER, SERVER, UDP, false_alarms, finding_of, hosts

HOUR, DAY = 3600, 86_400
STEP = 120


def alert_times(level, flows_a_second, start, stop, heavy_share=0.0):
    random, times = np.random.default_rng(start), []
    for now in range(start, stop, STEP):
        number = random.poisson(flows_a_second * 0.001 * STEP)
        stretch = np.where(random.random(number) < heavy_share, 8, 1)
        scores = 3 + random.exponential(1 / np.log(10), number) * stretch
        times += [now] * offer(level, now, map(damped, scores.tolist()))
    return np.array(times)


def offer(level, now, ranks):
    ranks = sorted(ranks, reverse=True)
    level.enter(now, ranks)
    return next((at for at, rank in enumerate(ranks) if not level.admits(now, rank)), len(ranks))


@pytest.mark.parametrize("heavy_share", [0, 0.15])
@pytest.mark.parametrize("flows_a_second", [1, 30, 1000])
def test_normal_traffic_gives_about_the_budget(flows_a_second, heavy_share):
    times = alert_times(Level(20), flows_a_second, 0, 3 * DAY, heavy_share)
    assert (times < HOUR).sum() <= (10 if heavy_share else 6)
    assert 12 <= (times < DAY).sum() <= 40
    assert 14 <= (times >= DAY).sum() / 2 <= 26


@pytest.mark.parametrize("budget", [0, 2, 300])
def test_the_budget_is_a_setting(budget):
    times = alert_times(Level(budget), 100, 0, 3 * DAY)
    assert (times >= DAY).sum() / 2 == pytest.approx(budget, rel=0.2, abs=min(budget, 1.5))


def test_a_sudden_rise_in_traffic_gives_no_burst():
    level = Level(20)
    alert_times(level, 1, 0, DAY)
    assert len(alert_times(level, 1000, DAY, DAY + 2 * HOUR)) <= 10


@pytest.mark.parametrize("age", [HOUR, 2 * DAY])
@pytest.mark.parametrize("flows_a_second", [1, 1000])
def test_a_wave_of_attacks_does_not_lift_the_level_for_long(flows_a_second, age):
    level, random = Level(20), np.random.default_rng(0)
    alert_times(level, flows_a_second, 0, age)
    before = level.value(age)
    sent = sum(offer(level, age + at, random.uniform(8, 10, 5)) for at in range(0, 900, 9))
    assert 1 <= sent <= 12
    assert offer(level, age + 900, [12.0] * 50) == 50
    alert_times(level, flows_a_second, age + 900, age + HOUR)
    assert level.value(age + HOUR) < before + 1


def test_a_false_alarm_of_one_rank_does_not_always_pass():
    level = Level(20)
    assert sum(offer(level, now, [6.0]) for now in range(0, 2 * DAY, 300)) <= 40


def test_the_desk_starts_quietly_at_1000_flows_a_second_and_still_finds_attacks(scene):
    random = np.random.default_rng(1)
    for _ in range(90):
        scene.see(false_alarms(random, scene.now, 10))
        scene.wait(10)
    noise = len(scene.sent)
    scene.see(scene.flows(port=53, proto=UDP, n=400, score=4.5))
    scene.see(scene.flows(dest=OUTSIDER, score=12))
    scene.wait()
    assert noise <= 5 and [event["src_ip"] for event in scene.sent[noise:]] == [HOST, HOST]
    assert len(scene.incidents(alerted=False, limit=1000)) > 700


def test_a_new_installation_alerts_on_what_is_clear_and_not_on_what_barely_passes(scene):
    scene.see(scene.flows(src=hosts("10.1.0.0", 20), dest=hosts("10.2.0.0", 20), score=3.3))
    scene.see(scene.flows(score=5))
    beacon = scene.flows(dest=OUTSIDER, n=9, score=1)
    scene.see(beacon, finding_of("beacon", beacon, 6, "src_ip dest_ip proto dest_port"))
    scene.wait()
    assert scene.said("score") == ["6.0", "5.0"]


def test_severe_incidents_are_never_held_back(scene):
    for source in hosts("10.1.0.0", 30):
        scan = scene.probes(src=[source], dest=[source + 256], port=np.arange(40), score=1)
        scene.see(scan, finding_of("fan_out", scan, 10))
        scene.wait(1)
    scene.wait()
    assert [event["alert"]["severity"] for event in scene.sent] == [1] * 30


def test_volume_agreement_and_direction_raise_the_rank(scene):
    scene.see(scene.flows(src=OUTSIDER, port=1))
    scene.see(scene.flows(port=2), field="a")
    scene.see(scene.flows(port=3, scores=[5, 5, 6]), field="b")
    scene.see(scene.flows(port=4, n=200), field="c")
    scene.see(scene.flows(port=5, score=1e6, scores=[1e6] * 3), field="d")
    ranked = scene.incidents(order="severity")
    assert [incident["dest_port"] for incident in ranked] == [5, 4, 3, 2, 1]
    assert [incident["severity"] for incident in ranked] == [2, 2, 3, 3, 3]


def test_a_false_alarm_that_recurs_does_not_win_by_count(scene):
    for _ in range(200):
        scene.see(scene.flows(score=3.2))
        scene.wait(300)
    assert scene.sent == [] and scene.outline()[0][-1] == 200
    for _ in range(12):
        scene.see(scene.flows(dest=OUTSIDER, score=5))
        scene.wait()
        scene.wait(2 * HOUR)
    assert 1 <= len(scene.sent) <= 4


def test_the_level_outlasts_a_restart(scene):
    for hour in range(12):
        pair = {"src": hosts("10.1.0.0", 2) + 2 * hour, "dest": hosts("10.2.0.0", 2) + 2 * hour}
        scene.see(scene.flows(**pair))
        scene.wait(HOUR)
    level = scene.level()
    scene.restart()
    assert scene.level() == level > 6


@pytest.mark.parametrize(
    "texts",
    [
        ["192.0.2.0/24", "2001:db8::/32", "!192.0.2.128/25"],
        [" 192.0.2.7/24 , 2001:DB8::/32,!192.0.2.128/25, "],
        ['"[192.0.2.0/24,2001:db8::/32, ![192.0.2.128/26,192.0.2.192/255.255.255.192]]"'],
        ["[192.0.2.0/24,", "2001:db8::/32,", "!192.0.2.128/25]"],  # a variable is split at spaces
    ],
)
def test_the_home_network_as_people_type_it(texts):
    home = HomeNet(texts)
    assert home.direction("10.0.0.1", "192.0.2.1") == "inbound"
    assert home.direction("2001:db8::1", "2001:db9::1") == "outbound"
    assert home.direction("192.0.2.1", "224.0.0.251") == "internal"
    assert home.direction("192.0.2.200", "10.0.0.1") == "external"


def test_the_home_network_is_the_private_ranges_unless_given():
    assert HomeNet().direction(SERVER, OUTSIDER) == "outbound"
    assert HomeNet(["any"]).direction(SERVER, OUTSIDER) == "internal"
    for text in ("10.0.0.0/33", "[10.0.0.0/8", "10.0.0.0/8]", "$HOME_NET", "[]"):
        with pytest.raises(SettingsError, match="--home-net"):
            AlertOptions(home_net=[text])
    with pytest.raises(SettingsError, match="--alerts-a-day"):
        AlertOptions(alerts_a_day=float("nan"))


def test_what_many_hosts_do_at_one_service_alerts_a_few_times_and_hides_nothing(scene):
    clock = {"port": 123, "proto": UDP}
    for source in hosts("10.1.0.0", 60):
        scene.see(scene.flows(src=[source], score=7 + source % 5 / 10, **clock))
        scene.wait(17)
    assert len(scene.sent) == 3 and len(scene.incidents()) == 60
    scene.see(scene.flows(dest=OUTSIDER, score=6))
    scene.see(scene.flows(score=7, n=100, **clock))
    scene.see(scene.flows(src="10.0.0.67", score=7, **clock), field="size")
    scene.see(scene.flows(src="10.0.0.68", score=10, **clock))
    scene.wait()
    assert len(scene.sent) == 7


def test_an_incident_that_grows_lifts_the_level_as_one(scene):
    for beat in range(60):
        scene.see(scene.flows(score=3.1))
        flows = scene.flows(dest=OUTSIDER, score=1)
        scene.see(flows, finding_of("beacon", flows, 3 + beat / 12, "src_ip dest_ip proto"))
        scene.wait()
    assert scene.level() < 4
