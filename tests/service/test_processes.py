"""`oddflow serve` as a real process, with a trained model and the sample captures."""

import httpx

from oddflow.service.bus.memory import MemoryBus
from tests.service.deployment import SUSPECT, assert_same, post, score_suspect
from tests.service.doubles import gateway_on
from tests.service.processes import Role


def test_one_process_scores_as_the_command_does(trained_model, tmp_path):
    with Role("serve", "--model", trained_model, "--port", 0, "--state", tmp_path) as serve:
        expected = score_suspect("--model", trained_model)
        assert {record["anomalous"] for record in expected} >= {True, False}
        assert_same(post(serve.url, SUSPECT.read_bytes()), expected)
        assert_same(score_suspect("--url", serve.url), expected)

        # The flows that are still open in a stream reach the monitor at SIGTERM.
        reply = httpx.post(f"{serve.url}/score?stream=s", content=SUSPECT.read_bytes(), timeout=120)
        assert serve.terminate() == 0
    with gateway_on(MemoryBus(), tmp_path) as front:
        incidents = front.http.get("/alerts").json()["alerts"]
    odd = {record["flow_id"] for record in expected if record["anomalous"]}
    still_open = odd - {record["flow_id"] for record in reply.json()["flows"]}
    assert still_open & {flow["flow_id"] for each in incidents for flow in each["examples"]}
