"""Later windows, from training to reasons."""

import json
from dataclasses import replace

import numpy as np
import pytest

from oddflow.cli import main
from oddflow.models import folder
from oddflow.models.encoding import fields as f
from oddflow.models.encoding import grid
from oddflow.models.model import load
from oddflow.models.presets import PRESETS
from oddflow.models.results import UNJUDGED, Thresholds
from oddflow.output import result_records
from oddflow.training import sample as sampling
from oddflow.training.sample import Sample
from oddflow.training.train import Trainer, Watcher
from tests.models.flows import NORMAL, heads_of, read
from tests.openings import dns_query
from tests.traffic.shorthand import pcap, udp
from tests.training.office import Office, heads

DEFAULT = Thresholds()


@pytest.fixture(scope="module")
def sample():
    return Sample.draw([heads(Office(0).normal(1500))], 10**6)


@pytest.fixture(scope="module")
def model_folder(sample, tmp_path_factory):
    out = tmp_path_factory.mktemp("office")
    Trainer(sample, PRESETS["default"], effort=0.15).train(out, Watcher())
    return out


@pytest.fixture(scope="module")
def model(model_folder):
    return load(model_folder, "cpu")


@pytest.fixture(scope="module")
def another_day():
    return heads(Office(1).normal(1200, slow_share=0.3))


def ids(heads):
    return set(heads.flows["flow_id"].tolist())


def shell(office):
    return [(turn % 2, office.text(office.random.randint(8, 90))) for turn in range(24)]


def keystrokes(office):
    return [(turn % 2, office.random.randbytes(36)) for turn in range(24)]


def keystrokes_in_tls(office):
    """Only the shape changes, so it takes a window that lies wholly in the tunnel."""
    return [(turn % 2, office.records(31)) for turn in range(80)]


def upload(office):
    return [(0, office.random.randbytes(40_000))]


def late_shell(office):
    return [(1, office.records(60_000)), *shell(office), *shell(office)]


@pytest.mark.parametrize(
    ("opening", "later"),
    [
        (Office.tls, shell),
        (Office.tls, late_shell),
        (Office.tls, keystrokes),
        (Office.tls, keystrokes_in_tls),
        (Office.http, keystrokes),
        (Office.http, upload),
    ],
)
def test_a_tunnel_after_a_normal_opening_is_flagged_in_a_window(model, opening, later):
    office = Office(2)
    results = model.judge(
        heads([opening(office, lambda: later(office)) for _ in range(20)]), DEFAULT
    )
    flagged = results.flows[results.anomalous == 1]
    assert (flagged["window"] == 0).sum() <= 1
    # So short a training varies with the number of threads: 16 to 20 are caught.
    assert len(set(flagged["flow_id"][flagged["window"] > 0])) >= 14


def test_normal_windows_stay_near_the_set_rate(model, another_day):
    chosen = another_day.where(another_day.flows["window"] == 1)
    assert len(chosen) > 400
    assert (model.judge(chosen, Thresholds(0.02)).anomalous == 1).mean() < 0.04
    assert model.judge(chosen, DEFAULT).anomalous.sum() <= 3


def test_the_threshold_for_windows_is_not_idle(model, another_day):
    windows = another_day.where(another_day.flows["window"] > 0)
    assert 0.03 < model.judge(windows, Thresholds(0.1)).anomalous.mean() < 0.15


def test_a_window_has_no_opening_and_no_random_bytes():
    office = Office(6)
    flows = [
        [(0, udp(office.random.randbytes(500), sport=port)) for _ in range(20)]
        for port in (2000, 2001)
    ]
    emitted = heads(flows)
    tokens = grid.encode(emitted)
    assert f.are_windows(tokens).tolist() == (emitted.flows["window"] > 0).tolist()
    first, second = tokens[f.are_windows(tokens)]
    assert np.array_equal(first, second)
    assert (first[f.NAME :] == f.ABSENT).all()


def test_a_window_reads_the_names_of_a_dns_tunnel():
    window = heads_of([udp(dns_query(b"a" * 50 + b".example.org"))] * 20).slice(1, 2)
    assert grid.measure(window)[0, f.NAME_LONGEST, 0] == 50


def test_no_flow_has_windows_on_both_sides_of_the_split(sample):
    learned, held_out = sample.window_split.learned, sample.window_split.held_out
    assert len(learned) + len(held_out) == len(sample.windows) > len(ids(sample.windows))
    assert not ids(learned) & ids(held_out)


def test_a_few_endless_flows_crowd_out_nothing_and_judge_nothing():
    endless = heads_of([(at * 8, udp(sport=port)) for at in range(2000) for port in (1, 2, 3)])
    windows = endless.where(endless.flows["window"] > 0)
    short = read(NORMAL)
    drawn = Sample.draw([windows, short], 300)
    assert ids(drawn.flows) == ids(Sample.draw([short], 300).heads)
    assert len(drawn.windows) == 3 * sampling.WINDOWS_OF_A_FLOW
    assert (drawn.flows_seen, drawn.window_split) == (len(short), None)


def test_a_folder_that_saw_too_few_windows_judges_none(model, another_day, tmp_path):
    plain = replace(model.contents.calibration, windows=None)
    neighbours = model.contents.neighbours.of_heads
    folder.write(tmp_path, replace(model.contents, calibration=plain, neighbours=neighbours))
    some = another_day.slice(0, 200)
    results = load(tmp_path, "cpu").judge(some, DEFAULT)
    later = some.flows["window"] > 0
    assert later.any() and results.score[~later].any()
    assert np.isnan(results.score[later]).all() and np.isnan(results.scores[later]).all()
    assert (results.anomalous == UNJUDGED).tolist() == later.tolist()
    record = result_records(results)[later.argmax()]
    assert (record["score"], record["anomalous"]) == (None, None)


def test_the_paper_preset_judges_windows(another_day, tmp_path):
    paper = PRESETS["paper"]
    small = replace(
        paper,
        disenmamba=replace(paper.disenmamba, length=64, layers=1),
        freeup=replace(paper.freeup, width=8, latent=4),
    )
    sample = Sample.draw([heads(Office(8).normal(220))], 10**6)
    Trainer(sample, small, effort=0.02).train(tmp_path, Watcher())
    results = load(tmp_path, "cpu").judge(another_day.slice(0, 300), Thresholds(0.01))
    verdicts = results.anomalous[results.flows["window"] == 1]
    assert len(verdicts) > 10
    assert UNJUDGED not in verdicts
    assert verdicts.mean() < 0.15


def test_commands_show_windows(model_folder, tmp_path, capfd):
    def run(*args):
        with pytest.raises(SystemExit):
            main([str(arg) for arg in args])
        return capfd.readouterr()

    office, path = Office(7), tmp_path / "tunnel.pcap"
    path.write_bytes(pcap(office.tls(lambda: shell(office))))
    given = path, "--model", model_folder
    assert len(run("flows", path, "--json").out.splitlines()) == 1
    head, window = map(json.loads, run("score", *given, "--json").out.splitlines())
    assert (head["anomalous"], window["anomalous"], window["window"]) == (False, True, 1)
    assert any("data is text; usually random-looking" in r["text"] for r in window["reasons"])
    table = run("score", *given)
    assert "WINDOW" in table.out
    assert "1 flow, 1 later window, 1 anomalous" in table.err
    named = "explain", *given, "--flow", head["flow_id"], "--window"
    assert json.loads(run(*named, 1, "--json").out).items() >= window.items()
    assert "has no window 2" in run(*named, 2).err
