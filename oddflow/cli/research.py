"""`oddflow protocol` and `oddflow redundancy`: the papers' experiments."""

from pathlib import Path
from typing import Annotated

import typer

from oddflow.cli.evaluate import NormalOption, read_flows, refuse_overlap
from oddflow.cli.options import (
    Captures,
    DeviceOption,
    JsonOption,
    ModelOption,
    TzspPortsOption,
    traffic_options,
)
from oddflow.cli.terminal import Counter, note, write
from oddflow.cli.train import AblationOption, EffortOption, PresetName, PresetOption, SeedOption

PAPER_METRICS = ("auc", "acc_at_test_threshold", "macro_f1_at_test_threshold")


def protocol(
    normal: NormalOption,
    anomalous: Annotated[list[Path], typer.Option(metavar="CAPTURE...", help="Anomalous traffic.")],
    preset: PresetOption = PresetName.paper,
    ablations: AblationOption = None,
    train_flows: Annotated[
        int, typer.Option(metavar="N", min=100, help="Normal flows to train on.")
    ] = 10_000,
    test_flows: Annotated[
        int, typer.Option(metavar="N", min=1, help="Test flows of each kind.")
    ] = 5_000,
    seeds: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many runs, counting up from --seed.")
    ] = 5,
    seed: SeedOption = 0,
    effort: EffortOption = 1.0,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
    tzsp_ports: TzspPortsOption = None,
) -> None:
    """Train and test both networks as the papers do, to check their tables."""
    from oddflow.captures import CaptureReader
    from oddflow.models.devices import choose_device
    from oddflow.models.presets import PRESETS
    from oddflow.output import json_lines
    from oddflow.training.evaluation import tables
    from oddflow.training.evaluation.alone import NETWORKS
    from oddflow.training.evaluation.protocol import Protocol, trial
    from oddflow.training.train import Watcher

    chosen, where = PRESETS[preset].ablated(ablations or []), choose_device(device)
    options = traffic_options(tzsp_ports, snap_bytes=chosen.snap_bytes, windows=False)
    readers = {
        "--normal": CaptureReader(normal, options),
        "--anomalous": CaptureReader(anomalous, options),
    }
    refuse_overlap(readers)
    plan = Protocol(train_flows, test_flows, range(seed, seed + seeds))
    runs = []
    for draw in plan.draws(*(read_flows(reader, name) for name, reader in readers.items())):
        with Counter(f"training steps with seed {draw.seed}") as counter:
            run = trial(draw, chosen, where, effort, Watcher(note, lambda *_: counter.add(1)))
        aucs = ", ".join(f"{name} {tables.percent(run[name]['auc'])}" for name in NETWORKS)
        note(f"Seed {draw.seed}, AUC: {aucs}")
        runs.append(run)

    results = {
        name: {key: [run[name][key] for run in runs] for key in PAPER_METRICS} for name in NETWORKS
    }
    if as_json:
        settings = {"preset": chosen.name, "ablations": ablations or [], "seeds": list(plan.seeds)}
        write(json_lines([settings | results]))
        return
    table = tables.Table(
        f"{', '.join([f'{chosen.name} preset', *(ablations or [])])}: {train_flows:,} training "
        f"flows, {test_flows:,} + {test_flows:,} test flows; mean ± deviation over seeds: {seeds}",
        ["Network", *(tables.HEADINGS[key] for key in PAPER_METRICS)],
        [
            [tables.LABELS[name], *map(tables.mean_and_spread, metrics.values())]
            for name, metrics in results.items()
        ],
    )
    write(f"{table.text()}\n\n{tables.TEST_THRESHOLD_NOTE}\n".encode())


def redundancy(
    captures: Captures,
    model: ModelOption = None,
    flows: Annotated[int, typer.Option(metavar="N", min=3, help="How many flows to sample.")] = 512,
    seed: SeedOption = 0,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
    tzsp_ports: TzspPortsOption = None,
) -> None:
    """Measure how much DisenMamba's views and branches repeat each other (CKA)."""
    from oddflow.captures import CaptureReader
    from oddflow.models import folder
    from oddflow.models.devices import choose_device
    from oddflow.output import json_lines
    from oddflow.training.evaluation.redundancy import redundancy as analyse
    from oddflow.training.evaluation.tables import Table
    from oddflow.training.sample import Sample

    card, contents = folder.read(model or folder.STARTER)
    options = traffic_options(tzsp_ports, snap_bytes=card.snap_bytes, windows=False)
    reader = CaptureReader(captures, options)
    heads = Sample.draw(read_flows(reader, "the input"), flows, seed).heads
    layers = analyse(contents.networks, heads, choose_device(device))
    if as_json:
        write(json_lines([{"model": card.id, "flows": len(heads), "layers": layers}]))
        return
    rows = [
        [kind, *(_range(layer[kind]["mean"], layer[kind]["pairs"]) for layer in layers)]
        for kind in layers[0]
    ]
    title = f"Linear CKA over {len(heads):,} flows: mean (lowest to highest pair)"
    header = ["Pairs", *(f"Layer {number + 1}" for number in range(len(layers)))]
    write(f"{Table(title, header, rows).text()}\n".encode())


def _range(mean: float, values: list[float]) -> str:
    return f"{mean:.3f} ({min(values):.2f} to {max(values):.2f})"
