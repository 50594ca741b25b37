import pytest

from oddflow.service.bus.memory import MemoryBus
from oddflow.service.bus.redis import RedisBus
from oddflow.settings import SettingsError
from tests.service.doubles import PortModel, capture_from, gateway_on, worker_on

RATE = {"false_alarm_rate": 0.1, "thresholds": {}}
RAW = {"false_alarm_rate": 0.1, "thresholds": {"score": 9, "freeup": 4}}
# Of each 100 flows, those above a score of 3, of 1, and a FreeUp score of 4.
FLAGGED_AT_DEFAULT, FLAGGED_AT_RATE, FLAGGED_AT_RAW = 69, 89, 19


def flagged(front, hundreds=1):
    capture = capture_from(range(100, 100 + 100 * hundreds))
    return front.http.post("/score", content=capture).json()["summary"]["anomalous"] / hundreds


def test_a_change_reaches_every_worker_at_once(bus, tmp_path):
    models = PortModel(1e-4), PortModel(1e-4)
    with worker_on(bus, models[0]), worker_on(bus, models[1]), gateway_on(bus, tmp_path) as front:
        http = front.http
        assert http.get("/thresholds").json() == {"false_alarm_rate": 0.001, "thresholds": {}}
        assert flagged(front, 10) == FLAGGED_AT_DEFAULT
        assert http.put("/thresholds", json={"false_alarm_rate": 0.1}).json() == RATE
        assert flagged(front, 10) == FLAGGED_AT_RATE
        assert http.put("/thresholds", json={"thresholds": RAW["thresholds"]}).json() == RAW
        assert flagged(front, 10) == FLAGGED_AT_RAW
        assert http.put("/thresholds", json={"false_alarm_rate": 0.1}).json() == RATE
        assert http.delete("/thresholds").json()["false_alarm_rate"] == 0.001
        assert flagged(front, 10) == FLAGGED_AT_DEFAULT
    assert all(model.calls for model in models)


def test_a_change_survives_a_restart_and_a_new_model_keeps_only_the_rate(tmp_path):
    def restart(model_id, change=None):
        bus = MemoryBus()
        with worker_on(bus, PortModel(id=model_id), 0.5), gateway_on(bus, tmp_path) as front:
            if change:
                front.http.put("/thresholds", json=change)
            return flagged(front), front.http.get("/thresholds").json()

    restart("first", RAW)
    assert restart("first") == (FLAGGED_AT_RAW, RAW)
    assert restart("second") == (FLAGGED_AT_RATE, RATE)


def test_another_gateway_asks_the_monitor_and_a_request_that_timed_out_is_dropped(
    redis_url, tmp_path_factory, monkeypatch
):
    bus = RedisBus(redis_url, lease=2)
    first, second = (tmp_path_factory.mktemp("state") for _ in range(2))
    with gateway_on(bus, first):
        pass
    with worker_on(bus), gateway_on(bus, second) as other:
        with monkeypatch.context() as hurried:
            hurried.setattr("oddflow.service.bus.control.ANSWER_SECONDS", 0.1)
            assert other.http.put("/thresholds", json=RATE).status_code == 503
        with gateway_on(bus, first):
            assert flagged(other) == FLAGGED_AT_DEFAULT
            assert other.http.put("/thresholds", json=RAW).json() == RAW
        assert flagged(other) == FLAGGED_AT_RAW
    assert [(each / "thresholds.json").exists() for each in (first, second)] == [True, False]


def test_bad_values_change_nothing(service):
    http = service().http
    before = http.get("/thresholds").json()
    for body in [
        "",
        "{}",
        "[1]",
        '{"false_alarm_rate": 0}',
        '{"false_alarm_rate": 5}',
        '{"false_alarm_rate": NaN}',
        '{"false_alarm": 0.1}',
        '{"thresholds": {"score": true}}',
        '{"thresholds": {"score": 1e999}}',
        '{"thresholds": {"free_up": 3}}',
    ]:
        assert http.put("/thresholds", content=body).status_code == 422, body
    assert http.put("/thresholds", content=" " * 100_000).status_code == 413
    assert http.get("/thresholds").json() == before
    assert http.put("/thresholds", content='\ufeff{"false_alarm_rate": 0.1}\r\n').json() == RATE


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("{", "is damaged"),
        ("[]", "is damaged"),
        ('{"format_version": 2}', "was written by a newer"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, text, fault):
    (tmp_path / "thresholds.json").write_text(text)
    with (
        pytest.raises(SettingsError, match=rf"thresholds\.json {fault}"),
        gateway_on(MemoryBus(), tmp_path),
    ):
        pass
