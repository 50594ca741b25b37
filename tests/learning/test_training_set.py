"""What retraining learns from, and the trial that a candidate comes with."""

import shutil

import numpy as np
import pytest

from oddflow.behaviour.profiles import Observed
from oddflow.captures import CaptureReader
from oddflow.errors import ModelError
from oddflow.models.encoding.grid import SNAP_BYTES
from oddflow.service.monitor.feedback import Feedback
from oddflow.service.monitor.learning.training_job import (
    CURRENT,
    MODEL,
    PLAN,
    TRAINING_SET,
    TRIAL,
    Plan,
    TrainingProcess,
)
from oddflow.service.monitor.learning.training_set import TrainingSet, Trial
from oddflow.traffic.heads import Heads
from oddflow.traffic.options import TrafficOptions
from tests.conftest import ROOT
from tests.learning.tap import DAY, confirmed, flows_at, seconds_of
from tests.service.processes import START_SECONDS, wait_until

BAD, MARKED = 1, 2  # as destination ports


def training_set(examples, trial=True):
    sample = flows_at(0, DAY, 10_000, dest_port=np.arange(10_000) % 100 == 0)
    normal = flows_at(-DAY, 1, examples, dest_port=MARKED, src_port=np.arange(examples))
    feedback = Feedback(normal, [confirmed(BAD)])
    return TrainingSet.prepare(sample, 10_000, Observed(), feedback, trial)


def test_confirmed_flows_are_left_out_and_a_tenth_is_kept_for_the_trial():
    flows = training_set(0)
    assert BAD not in flows.heads.flows["dest_port"]
    assert (len(flows.heads), len(flows.unseen), len(flows.confirmed)) == (8910, 990, 100)
    assert not np.isin(flows.unseen.flows["flow_id"], flows.heads.flows["flow_id"]).any()
    assert len(training_set(0, trial=False).heads) == 9900


def test_an_example_marked_normal_is_in_every_tenth_of_the_time():
    heads = training_set(4).heads
    assert (np.diff(seconds_of(heads)) >= 0).all()
    assert (heads.packets["time_ns"][:, 0] == heads.flows["start_ns"]).all()
    tenths = np.arange(len(heads)) * 10 // len(heads)
    for port in range(4):
        copies = (heads.flows["dest_port"] == MARKED) & (heads.flows["src_port"] == port)
        assert tenths[copies].tolist() == list(range(10))


def test_many_examples_do_not_crowd_out_the_traffic():
    flows = training_set(5000).heads.flows
    marked = flows[flows["dest_port"] == MARKED]
    assert 0.04 < len(marked) / len(flows) < 0.05
    assert set(np.unique(marked["src_port"], return_counts=True)[1]) == {3}


def run_on(folder):
    plan = Plan(activate=False, replaces=None, effort=1, false_alarm_rate=0.001)
    (folder / PLAN).write_text(plan.model_dump_json())
    wait_until(TrainingProcess(folder, "cpu").finished, START_SECONDS)


def test_the_trial_counts_what_each_model_flags(tmp_path, trained_model, write_model):
    normal, suspect = (
        Heads.concat(list(CaptureReader([path], TrafficOptions(snap_bytes=SNAP_BYTES))))
        for path in (ROOT / "samples" / f"{name}.pcap.gz" for name in ("normal", "suspect"))
    )
    TrainingSet(normal, 1, {}, normal.slice(0, 200), suspect, Heads.empty()).write(
        tmp_path / TRAINING_SET
    )
    current = write_model(tmp_path / CURRENT, "current")
    shutil.copytree(trained_model, tmp_path / MODEL)  # as if the service had stopped just then
    run_on(tmp_path)
    trial = Trial.model_validate_json((tmp_path / TRIAL).read_bytes())
    assert (trial.current, trial.unseen.flows, trial.marked_normal.flows) == (current, 200, 0)
    assert trial.confirmed.by_current == trial.confirmed.by_candidate > trial.unseen.by_candidate


def test_the_process_says_what_went_wrong(tmp_path):
    (tmp_path / TRAINING_SET).write_text("not arrays")
    with pytest.raises(ModelError, match=r"training-set\.safetensors is damaged$"):
        run_on(tmp_path)
