from tests.conftest import ROOT
from tests.service.processes import environment, run_oddflow


def test_scoring_leaves_no_device_id_for_a_library_to_report(tmp_path):
    """ONNX Runtime writes one when its telemetry is on, which it is not if it sees a CI."""
    variables = {name: value for name, value in environment().items() if name.startswith("NUMBA")}
    done = run_oddflow(
        "score", ROOT / "samples/suspect.pcap.gz", env={**variables, "HOME": tmp_path}
    )
    assert done.returncode == 0 and list(tmp_path.iterdir()) == []
