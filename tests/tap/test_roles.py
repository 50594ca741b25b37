"""Taps as their users run them: real processes, a trained model and real capture programs."""

import gzip
import re
import signal
import subprocess
from socket import gethostname

import httpx

from oddflow.service.bus.messages import Origin
from oddflow.service.bus.redis import RedisBus
from oddflow.service.capture.health import WARNINGS
from oddflow.service.capture.pipe import Pipe
from oddflow.service.metrics import ABANDONED, DEAD_LETTER, LOST, SHED
from oddflow.traffic.reasons import REASONS
from tests.conftest import ROOT
from tests.packets import connection, ethernet, read
from tests.service import processes
from tests.service.deployment import PCAP_HEADER, odd_packets
from tests.service.doubles import alerts_in, worker_on
from tests.service.processes import Role, wait_until
from tests.tap.rig import Collector, assert_balanced, datagram, finals, ports_of
from tests.tap.wire import TAP, Samples

SUSPECT = gzip.decompress((ROOT / "samples" / "suspect.pcap.gz").read_bytes())
ONLY_NET_RAW = ["setpriv", "--bounding-set", "-all,+net_raw,+dac_override"]


def test_serve_reads_an_interface_and_flushes_at_sigterm(
    wire, trained_model, tmp_path, monkeypatch
):
    (tmp_path / "suspect.pcap").write_bytes(SUSPECT)
    monkeypatch.setattr(processes, "ODDFLOW", [*ONLY_NET_RAW, *processes.ODDFLOW])
    args = "--model", trained_model, "--port", 0, "--state", tmp_path
    with wire.role("serve", "--interface", TAP, *args) as serve:
        assert serve.url
        sent, _ = wire.replay(tmp_path / "suspect.pcap")

        def at_rest():
            value = wire.metrics(serve)
            settled = value("results_total") == value("flows_total")
            return value("packets_total") == sent and settled and value

        assert_balanced(value := wait_until(at_rest, 60))
        assert value("flows_total") == read(SUSPECT)[1].flows
        assert value("flows_scored_total") == value("results_total")
        assert value("packets_dropped_total") == value("tap_warning") == 0
        assert serve.terminate() == 0, serve.log
    assert alerts_in(tmp_path)


def test_a_broken_pipe_ends_serve_with_a_message_after_the_last_alerts(trained_model, tmp_path):
    args = "--model", trained_model, "--port", 0, "--state", tmp_path
    with Role("serve", "-", *args, stdin=subprocess.PIPE) as serve:
        serve.process.stdin.write(SUSPECT + b"\xff" * 64)
        serve.process.stdin.flush()
        assert serve.process.wait(processes.START_SECONDS) == 1
        assert serve.log.splitlines()[-1].startswith("oddflow: standard input: ")
    assert alerts_in(tmp_path)


def test_capture_tells_a_live_pipe_from_a_recording(own_redis):
    args = "capture", "-", "--redis", own_redis.url
    with worker_on(bus := RedisBus(own_redis.url)):
        with Role(*args, stdin=subprocess.PIPE) as capture:
            capture.wait_for("first packet")
            capture.process.stdin.write(PCAP_HEADER + odd_packets([7], packets=1))
            capture.process.stdin.flush()
            assert ports_of((live := Collector(bus)).wait_for(1)) == [7]
            capture.process.stdin.close()
            assert capture.process.wait(60) == 0
            capture.process.stdin = None
        assert {batch.origin for batch in live.batches} == {Origin.TAP}

        assert processes.run_oddflow(*args, input=SUSPECT, timeout=240).returncode == 0
        assert len(finals((recorded := Collector(bus)).at_rest())) == read(SUSPECT)[1].flows
        assert {(b.origin, b.sensor) for b in recorded.received} == {(Origin.FILE, gethostname())}
        assert set(recorded.records["flow_id"]) == set(recorded.flows["flow_id"].tolist())


def test_ctrl_c_during_start_up_ends_a_role_quietly(own_redis):
    with Role("capture", "-", "--redis", own_redis.url, stdin=subprocess.PIPE) as capture:
        capture.wait_for("first packet")
        capture.process.send_signal(signal.SIGINT)
        assert capture.process.wait(60) == -signal.SIGINT
        assert len(capture.log.splitlines()) == 1


def test_tcpdumps_ring_is_followed_through_a_kill(wire, own_redis, program, tmp_path):
    (ring := tmp_path / "ring").mkdir()
    args = "--follow", ring, "--state", tmp_path, "--redis", own_redis.url, "--metrics-port", 0
    options = "-U", "--immediate-mode", "-Z", "root", "-C", "1", "-z", "gzip", "-B", "65536"
    with wire.inside():
        command = [program("tcpdump"), "-i", TAP, "-s", "2000", *options, "-w", ring / "part"]
        tcpdump = subprocess.Popen(command, stderr=subprocess.PIPE)

    def send(ports):
        data = [bytes(1400), bytes(1400)]
        wire.send(ethernet(packet) for port in ports for packet in connection(port, data=data))

    with worker_on(bus := RedisBus(own_redis.url)), tcpdump:
        monitor = Collector(bus)
        try:
            assert b"listening" in tcpdump.stderr.readline()
            with Role("capture", *args) as doomed:
                doomed.wait_for("capturing")
                wire.send([datagram(9999)])  # still open at the kill
                send(range(1, 401))
                monitor.wait_for(400)
            send(range(401, 801))
            with Role("capture", *args) as capture:
                monitor.wait_for(801)
                assert_balanced(Samples(httpx.get(f"{capture.url}/metrics").text))
                assert capture.terminate() == 0
        finally:
            tcpdump.terminate()
        assert ports_of(finals(monitor.at_rest())) == [*range(1, 801), 9999]
    assert list(ring.glob("*.gz"))


def test_the_docs_name_every_reason():
    tap, captures = ((ROOT / "docs" / name).read_text() for name in ("tap.md", "captures.md"))
    rows, skip_rows = (set(re.findall(r"^\| `(\w+)`", text, re.M)) for text in (tap, captures))
    assert {ABANDONED, DEAD_LETTER, LOST, SHED, *Pipe([]).dropped, *WARNINGS} <= rows
    assert set(REASONS.values()) <= rows | skip_rows and "captures.md#skipped-packets" in tap
