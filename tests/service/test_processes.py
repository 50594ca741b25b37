"""`oddflow serve` as a real process, with a trained model and the sample captures."""

import httpx

from tests.alerts.scenes import HOST, probes
from tests.packets import RAW, pcap
from tests.service.deployment import SUSPECT, assert_same, post, score_suspect
from tests.service.doubles import alerts_in
from tests.service.processes import Role


def test_one_process_scores_as_the_command_does(trained_model, tmp_path):
    with Role("serve", "--model", trained_model, "--port", 0, "--state", tmp_path) as serve:
        expected = score_suspect("--model", trained_model)
        assert {record["anomalous"] for record in expected} >= {True, False}
        assert_same(post(serve.url, SUSPECT.read_bytes()), expected)
        assert_same(score_suspect("--url", serve.url), expected)

        # The flows that are still open in a stream become alerts at SIGTERM.
        scan = pcap(probes(), RAW)
        assert not httpx.post(f"{serve.url}/score?stream=s", content=scan).json()["flows"]
        assert serve.terminate() == 0
    assert [alert["src_ip"] for alert in alerts_in(tmp_path)] == [HOST]
