"""`oddflow train` and `oddflow calibrate`"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oddflow.cli.options import (
    Captures,
    DeviceOption,
    HomeNetOption,
    Inputs,
    JsonOption,
    ModelOption,
    TzspPortsOption,
    traffic_options,
)
from oddflow.cli.tables import NO_WINDOWS, FlowTable, show_summary
from oddflow.cli.terminal import Counter, note, write
from oddflow.settings import SettingsError

if TYPE_CHECKING:
    from oddflow.incidents.review import Review
    from oddflow.training.sample import Sample
    from oddflow.training.train import Watcher

OUTLIERS_SHOWN = 10


class PresetName(StrEnum):
    default = "default"
    paper = "paper"


PresetOption = Annotated[
    PresetName,
    typer.Option(
        case_sensitive=False,
        help="default detects best and trains on a CPU. paper is both models as published.",
    ),
]
SeedOption = Annotated[int, typer.Option(metavar="N", min=0, max=2**32 - 1, help="Random seed.")]
EffortOption = Annotated[
    float,
    typer.Option(metavar="X", gt=0, max=100, help="Scales the number of training steps."),
]
MaxFlowsOption = Annotated[
    int,
    typer.Option(metavar="N", min=100, help="A larger input is sampled evenly down to this."),
]
AblationOption = Annotated[
    list[str] | None,
    typer.Option(
        "--ablation",
        metavar="NAME",
        help="A variant from the papers' ablation tables, such as no_low_rank or sum_fusion.",
    ),
]


def train(
    inputs: Inputs,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The model folder to write.")],
    home_net: HomeNetOption = None,
    preset: PresetOption = PresetName.default,
    seed: SeedOption = 0,
    effort: EffortOption = 1.0,
    max_flows: MaxFlowsOption = 50_000,
    ablations: AblationOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
    tzsp_ports: TzspPortsOption = None,
) -> None:
    """Learn a network's normal traffic. Run it again to resume after an interrupt."""
    from oddflow.models import folder
    from oddflow.models.devices import choose_device
    from oddflow.models.presets import PRESETS

    chosen, where = PRESETS[preset].ablated(ablations or []), choose_device(device)
    sample, review = _read(inputs, home_net, chosen.snap_bytes, max_flows, seed, tzsp_ports)
    if sample.flows_seen:
        _say_if_few(sample)

        from oddflow.training.train import Trainer

        with _progress_bars() as watcher:
            Trainer(sample, chosen, seed, where, effort).train(out, watcher)
    else:
        assert sample.profiles is not None
        folder.write_profiles(out, sample.profiles, review.observed.describe())
    _report(out, sample, review, as_json)


def calibrate(
    captures: Captures,
    model: ModelOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write.  [default: --model]")
    ] = None,
    home_net: HomeNetOption = None,
    max_flows: MaxFlowsOption = 50_000,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
    tzsp_ports: TzspPortsOption = None,
) -> None:
    """Refit a model's thresholds, neighbours and profiles on new normal traffic, in seconds."""
    from oddflow.behaviour.baseline import from_arrays
    from oddflow.models import folder
    from oddflow.models.devices import choose_device
    from oddflow.training.calibrate import calibrate as refit

    if not (out := out or model):
        raise SettingsError("give --model, or --out to calibrate a copy of the starter weights")
    old, where = folder.read(model or folder.STARTER)[1], choose_device(device)
    if old.profiles and not home_net:
        home_net = list(from_arrays(old.profiles).home_net)
    snap_bytes = old.networks.preset.snap_bytes
    sample, review = _read(captures, home_net, snap_bytes, max_flows, 0, tzsp_ports)
    if not sample.flows_seen:
        raise SettingsError("calibrating needs packets: give logs to `oddflow train`")
    sample = replace(sample, learned_before=old.trained_on.get("learned_spans", ()))
    _say_if_few(sample)
    calibration, neighbours = refit(old.networks, sample, where)
    trained_on = {**old.trained_on, "calibrated_on": sample.describe()}
    new = folder.Contents(old.networks, calibration, neighbours, trained_on, sample.profiles)
    folder.write(out, new)
    _report(out, sample, review, as_json)


def _read(
    inputs: list[Path],
    home_net: list[str] | None,
    snap_bytes: int,
    limit: int,
    seed: int,
    tzsp_ports: list[int] | None,
) -> tuple["Sample", "Review"]:
    from oddflow.addresses import HomeNet
    from oddflow.inputs import InputReader
    from oddflow.training.holdout import MIN_FLOWS
    from oddflow.training.normal import read_normal

    home = HomeNet(home_net)
    reader = InputReader(inputs, traffic_options(tzsp_ports, snap_bytes=snap_bytes))
    with Counter("flows read") as counter:
        batches = reader.read(on_progress=lambda summary: counter.set(summary.flows))
        sample, review = read_normal(batches, home, limit, seed)
    show_summary(asdict(reader.summary()))
    if len(sample.flows) < MIN_FLOWS and reader.summary().flows > sample.flows_seen:
        sample = replace(sample, flows_seen=0)  # logs, with too few packets beside them
    if sample.flows_seen > limit:
        note(f"Using an even sample of {limit:,} flows.")
    return sample, review


def _say_if_few(sample: "Sample") -> None:
    from oddflow.models.results import DEFAULT_FALSE_ALARM_RATE

    held_out = len(sample.split.held_out)
    if held_out * DEFAULT_FALSE_ALARM_RATE < 1:
        note(
            f"These are few flows: false-alarm rates below 1 in {held_out:,} will be estimates. "
            "10,000 flows or more, over a whole day, give better thresholds."
        )
    if sample.window_split is None:
        note(NO_WINDOWS)


@contextmanager
def _progress_bars() -> Iterator["Watcher"]:
    from rich.console import Console
    from rich.progress import Progress, TaskID

    from oddflow.training.train import Watcher

    tasks: dict[str, TaskID] = {}
    with Progress(console=Console(stderr=True), refresh_per_second=2) as bars:

        def show(network: str, step: int, steps: int) -> None:
            if network not in tasks:
                tasks[network] = bars.add_task(f"Training {network}")
            bars.update(tasks[network], completed=step, total=steps)

        yield Watcher(note, show)


def _report(out: Path, sample: "Sample", review: "Review", as_json: bool) -> None:
    from oddflow.models import folder
    from oddflow.output import json_lines
    from oddflow.training.outliers import least_like_the_rest

    card, contents = folder.read(out)
    neighbours = contents.neighbours
    outliers = least_like_the_rest(sample.heads, neighbours, OUTLIERS_SHOWN) if neighbours else []
    weights = contents.calibration.weights if neighbours else {}
    if as_json:
        found = {
            "least_like_the_rest": outliers,
            "left_out": [each.model_dump(mode="json") for each in review.left_out],
            "suspects": [each.model_dump(mode="json") for each in review.suspects],
        }
        write(json_lines([{**asdict(card), "weights": weights, **found}]))
        return
    for line in review.lines():
        note(line)
    if not neighbours:
        note(f"Wrote model {card.id} to {out}. It has profiles only: the networks need packets.")
        return
    note("These flows look least like the rest. Check them, as they now count as normal:")
    FlowTable().show(outliers)
    note(f"Wrote model {card.id} to {out}.")
