"""`flows` and `score`, with a model whose scores are known."""

import json
import signal
import subprocess

import pytest

from oddflow.cli import main
from oddflow.service.bus.memory import MemoryBus
from tests.logs.writing import conn, line, tsv
from tests.packets import connection, ethernet, pcap
from tests.service.doubles import PortModel, capture_from, gateway_on, worker_on
from tests.service.processes import ODDFLOW, environment


@pytest.fixture
def oddflow(capfd, monkeypatch, tmp_path):
    """Runs a command in this process, in a folder with a.pcap. Returns its status and output."""
    monkeypatch.setattr("oddflow.models.model.load", lambda *_: PortModel())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.pcap").write_bytes(capture_from([1010, 1099, 1050, 1020]))

    def run(*args):
        with pytest.raises(SystemExit) as ended:
            main(list(args))
        return ended.value.code, *capfd.readouterr()

    return run


@pytest.fixture
def url(tmp_path_factory):
    bus = MemoryBus()
    with worker_on(bus), gateway_on(bus, tmp_path_factory.mktemp("state")) as front:
        yield front.url


def test_flows_prints_a_table_or_json(oddflow):
    status, table, notes = oddflow("flows", "a.pcap")
    header, first, *rest = table.splitlines()
    assert (status, len(rest), notes) == (0, 3, "4 packets, 4 flows\n")
    assert first.split()[:5] == [
        "2027-01-15", "08:00:00.000", "UDP", "192.0.2.1:1010", "192.0.2.2:53",
    ]  # fmt: skip
    assert header.index("SOURCE") == first.index("192.0.2.1")
    records = [json.loads(line) for line in oddflow("flows", "a.pcap", "--json")[1].splitlines()]
    assert [record["src_port"] for record in records] == [1010, 1099, 1050, 1020]
    assert "score" not in records[0]
    assert records[0].keys() >= {"timestamp", "flow_id", "community_id", "window", "name"}


def test_flows_gives_a_long_flow_one_line_with_its_totals(oddflow, tmp_path):
    packets = connection(1000, data=[b"abc", b"defgh"])
    frames = [(4 * step, ethernet(packet)) for step, packet in enumerate(packets)]
    (tmp_path / "long.pcap").write_bytes(pcap(frames) + b"\xff" * 99)
    status, output, error = oddflow("flows", "long.pcap", "--json")
    (flow,) = map(json.loads, output.splitlines())
    assert status == 1 and "long.pcap" in error
    assert flow["duration"] == frames[-1][0]
    assert flow["pkts_toserver"] + flow["pkts_toclient"] == len(packets)
    assert flow["bytes_toserver"] + flow["bytes_toclient"] == sum(map(len, packets))


def test_flows_reads_logs_and_score_says_that_it_needs_packets(oddflow, url, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/conn.log").write_bytes(tsv([conn(service="ssl")]) + b"torn\n")
    (tmp_path / "logs/ssl.log").write_bytes(tsv([line(server_name="a\x1b[2J.example")], "ssl"))
    status, table, notes = oddflow("flows", "logs")
    assert (status, notes.splitlines()[:2]) == (0, ["1 flow", "1 bad line left out"])
    assert table.split()[-5:] == ["1.500", "700", "4,000", "tls", "a\\x1b[2j.example"]
    flow = json.loads(oddflow("flows", "logs", "--json")[1])
    assert (flow["timestamp"], flow["dest_port"]) == ("2023-11-14T22:13:20.000000+0000", 443)
    for command in (["logs"], ["logs/conn.log"], ["logs/conn.log", "--url", url]):
        status, _, error = oddflow("score", *command)
        assert status == 1 and "the networks need packets" in error


def test_the_table_has_the_oddest_first_with_reasons(oddflow):
    status, table, notes = oddflow("score", "a.pcap", "--top", "3")
    starts = [line.split()[:2] for line in table.splitlines()[1:]]
    assert starts == [
        ["9.9", "yes"], ["port", "1099"], ["5.0", "yes"], ["port", "1050"], ["2.0", "no"],
    ]  # fmt: skip
    assert status == 0 and "4 flows, 2 anomalous" in notes and "3 oddest" in notes
    assert "3 anomalous" in oddflow("score", "a.pcap", "--false-alarm-rate", "0.05")[2]


@pytest.mark.parametrize("options", [[], ["--json"], ["--json", "--false-alarm-rate", "0.05"]])
def test_a_gateway_gives_the_same_output(oddflow, url, tmp_path, options):
    (folder := tmp_path / "rotated").mkdir()
    (folder / "1.pcap").write_bytes(capture_from(range(2000, 2700))[:-5])
    (folder / "notes.txt").write_text("no capture at all")
    command = ["score", "rotated", "a.pcap", *options]
    local = oddflow(*command)
    assert "703 flows" in local[2] and "1.pcap is cut off" in local[2]
    assert oddflow(*command, "--url", url) == local


def test_a_typed_model_beats_a_gateway_in_the_settings(oddflow, monkeypatch):
    monkeypatch.setenv("ODDFLOW_URL", "redis://never-used")
    assert oddflow("score", "a.pcap", "--model", "m")[0] == 0
    status, _, error = oddflow("score", "a.pcap", "--model", "m", "--url", "http://127.0.0.1:1")
    assert status == 1 and "the gateway sets --model" in error


def test_bad_input_gets_one_line_that_names_the_file(oddflow, url, tmp_path):
    (tmp_path / "b.txt").write_text("no capture at all")
    for command in (["flows"], ["score"], ["score", "--url", url]):
        for name in ("b.txt", "missing"):
            status, output, error = oddflow(*command, name)
            assert (status, output, error.count("\n")) == (1, "", 1)
            assert error.startswith(f"oddflow: {name}: ")


def test_an_empty_capture_is_an_empty_result(oddflow, tmp_path):
    (tmp_path / "empty.pcap").write_bytes(capture_from([]))
    assert oddflow("score", "empty.pcap") == (0, "", "0 packets, 0 flows, 0 anomalous\n")


@pytest.mark.parametrize("ending", ["closed pipe", "Ctrl-C"])
def test_scoring_a_pipe_streams_and_ends_quietly(ending):
    capture = capture_from(range(1000, 1004), seconds_apart=30)
    options = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [*ODDFLOW, "score", "-", "--json"]
    # A shell starts its background jobs with Ctrl-C ignored, and their children inherit that.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, env=environment(), bufsize=0, **options) as process:
        process.stdin.write(capture[:-60])
        assert json.loads(process.stdout.readline())["src_port"] == 1000
        if ending == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            process.stdin.write(capture[-60:])
        assert process.wait(30) == (130 if ending == "Ctrl-C" else 1)
        assert process.stderr.read() == b""
