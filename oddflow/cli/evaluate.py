"""`oddflow evaluate`"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oddflow.cli.options import (
    DeviceOption,
    JsonOption,
    ModelOption,
    TzspPortsOption,
    traffic_options,
)
from oddflow.cli.terminal import Counter, note, printable, write
from oddflow.errors import CaptureError

if TYPE_CHECKING:
    from oddflow.captures import CaptureReader
    from oddflow.traffic.heads import Heads

REPORT_FILE = "index.html"
MAX_BASELINE_FLOWS = 50_000
CAPTURE_OPTIONS = ("--normal", "--anomalous", "--training")
CAPTURE_SUFFIX = re.compile(r"(?<=.)(\.(pcap|pcapng|cap))?(\.(gz|zst))?$", re.IGNORECASE)

NormalOption = Annotated[
    list[Path], typer.Option("--normal", metavar="CAPTURE...", help="Normal traffic.")
]


def spread_captures(args: list[str] | None) -> list[str]:
    """`--anomalous a b` as `--anomalous a --anomalous b`: Typer gives an option only one value."""
    spread: list[str] = []
    option = ""
    for arg in sys.argv[1:] if args is None else args:
        if arg.startswith("-") and arg != "-":
            option = arg.partition("=")[0]
        elif option in CAPTURE_OPTIONS and spread[-1] != option:
            spread.append(option)
        spread.append(arg)
    return spread


def evaluate(
    normal: NormalOption,
    anomalous: Annotated[
        list[Path],
        typer.Option(metavar="CAPTURE...", help="Anomalous traffic. Each file is a class."),
    ],
    model: ModelOption = None,
    training: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="CAPTURE...",
            help="Fit the baselines on this normal traffic.  [default: the model's training flows]",
        ),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help=f"Write {REPORT_FILE} here, with ROC and score plots."),
    ] = None,
    as_json: JsonOption = False,
    device: DeviceOption = "auto",
    tzsp_ports: TzspPortsOption = None,
) -> None:
    """Measure a model on normal and anomalous captures that it was not trained on."""
    from oddflow.captures import CaptureReader
    from oddflow.files import replace_file
    from oddflow.models.card import STARTER_NOTE
    from oddflow.models.model import load
    from oddflow.output import json_lines
    from oddflow.training.evaluation.baselines import Baselines
    from oddflow.training.evaluation.compare import Panel, compare
    from oddflow.training.evaluation.tables import LEGEND, class_tables, summary_tables
    from oddflow.training.sample import Sample

    loaded = load(model, device)
    options = traffic_options(tzsp_ports, snap_bytes=loaded.card.snap_bytes, windows=False)
    normals, anomalies, trainers = (
        CaptureReader(paths, options) for paths in (normal, anomalous, training or [])
    )
    refuse_overlap({"--normal": normals, "--anomalous": anomalies, "--training": trainers})
    if not anomalies.files:
        raise CaptureError("--anomalous has no flows")
    if report:
        report.mkdir(parents=True, exist_ok=True)

    baselines = None
    if training:
        sample = Sample.draw(read_flows(trainers, "--training"), MAX_BASELINE_FLOWS)
        baselines = Baselines.from_heads(sample.heads)
    panel = Panel(loaded, baselines)
    normal_scores = panel.score(read_flows(normals, "--normal"))
    classes = {
        name: panel.score(read_flows(CaptureReader([path], options), str(path)))
        for name, path in class_names(anomalies.paths).items()
    }
    evaluation = {"model": loaded.card.id} | compare(normal_scores, classes, panel.with_thresholds)

    if as_json:
        write(json_lines([evaluation]))
    else:
        tables = [*class_tables(evaluation), *summary_tables(evaluation)]
        write("\n\n".join([*(table.text() for table in tables), "\n".join([*LEGEND, ""])]).encode())
    if not loaded.card.calibrated:
        note(STARTER_NOTE)
    if report:
        from oddflow.training.evaluation.report import page

        against = printable(", ".join(map(str, normal)))
        subject = f"Model {loaded.card.id} ({loaded.card.preset} preset). Normal flows: {against}."
        replace_file(report / REPORT_FILE, page(subject, evaluation, normal_scores, classes))
        note(f"Wrote {report / REPORT_FILE}")


def class_names(files: list[Path]) -> dict[str, Path]:
    """Each file's name without its suffixes, or its whole path where two would share a name."""
    short = [printable(CAPTURE_SUFFIX.sub("", path.name)) for path in files]
    pairs = zip(short, files, strict=True)
    return {name if short.count(name) == 1 else printable(str(path)): path for name, path in pairs}


def refuse_overlap(readers: dict[str, "CaptureReader"]) -> None:
    """A careless glob can put one file on both sides, which would make every figure wrong."""
    roles: dict[Path, str] = {}
    for option, reader in readers.items():
        for path in reader.paths:
            if earlier := roles.get(path.resolve()):
                places = option if earlier == option else f"{earlier} and in {option}"
                raise CaptureError(f"{path} is given twice, in {places}")
            roles[path.resolve()] = option


def read_flows(reader: "CaptureReader", name: str) -> Iterator["Heads"]:
    """Shows progress, passes on the reader's notes, and refuses an input with no flows."""
    with Counter("flows") as counter:
        for heads in reader:
            yield heads
            counter.add(len(heads))
    summary = reader.summary()
    for text in summary.notes:
        note(text)
    if not summary.flows:
        raise CaptureError(f"{name} has no flows")
