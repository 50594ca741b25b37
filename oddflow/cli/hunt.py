"""`oddflow hunt`"""

import shutil
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oddflow.cli.options import (
    DeviceOption,
    FalseAlarmRateOption,
    Inputs,
    JsonOption,
    TzspPortsOption,
    traffic_options,
)
from oddflow.cli.tables import show_summary
from oddflow.cli.terminal import Counter, note, printable, write
from oddflow.service.monitor.options import AlertOptions
from oddflow.settings import SettingsError

if TYPE_CHECKING:
    from oddflow.incidents.incident import Incident

_COLUMNS = "{:>5}  {:5}  {:19}  "
MIN_TEXT_WIDTH = 40


def hunt(
    inputs: Inputs,
    alerting: AlertOptions,
    model: Annotated[
        Path | None,
        typer.Option(
            "--model",
            metavar="DIR",
            help="A folder made by `oddflow train`. Without one, the input is its own baseline.",
        ),
    ] = None,
    as_json: JsonOption = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a report that needs no server.")
    ] = None,
    top: Annotated[
        int,
        typer.Option(metavar="N", min=1, help="How many incidents the table shows, beside alerts."),
    ] = 20,
    false_alarm_rate: FalseAlarmRateOption = None,
    device: DeviceOption = "auto",
    tzsp_ports: TzspPortsOption = None,
) -> None:
    """Find the incidents in captures or logs, the most serious first."""
    from oddflow.files import PRIVATE, replace_file
    from oddflow.hunting import HuntOptions, hunt_files
    from oddflow.incidents.rules import read_rules
    from oddflow.models.results import Thresholds

    if html and not html.parent.is_dir():
        raise SettingsError(f"--html: there is no folder {html.parent}")
    options = HuntOptions(
        alerting.home_net,
        alerting.alerts_a_day,
        read_rules(alerting.suppressions) if alerting.suppressions else (),
        Thresholds(false_alarm_rate) if false_alarm_rate else Thresholds(),
        traffic_options(tzsp_ports),
    )
    with Counter("flows read") as counter:
        found, summary = hunt_files(
            inputs, model, options, device, lambda summary: counter.set(summary.flows)
        )
    incidents = found.incidents
    shown = [each for place, each in enumerate(incidents) if place < top or each.alerted]
    if as_json:
        write("".join(f"{each.model_dump_json()}\n" for each in incidents).encode())
    elif shown:
        write(_table(shown).encode())
    show_summary(asdict(summary))
    alerts = sum(each.alerted for each in incidents)
    note(f"{len(incidents):,} incident{'s' * (len(incidents) != 1)}, {alerts:,} worth an alert.")
    if len(shown) < len(incidents) and not as_json:
        note("--top shows more, and --json every one.")
    if not model:
        note("With no --model, the input was its own baseline: what only one host does stands out.")
    if html:
        from oddflow.report import report

        page = report(found, summary, [str(each) for each in inputs], model is not None)
        replace_file(html, page.encode(), PRIVATE)


def _table(incidents: "list[Incident]") -> str:
    header = _COLUMNS.format("RANK", "ALERT", "FIRST SEEN (UTC)")
    width = max(shutil.get_terminal_size((10**6, 0)).columns - len(header), MIN_TEXT_WIDTH)
    lines = [f"{header}INCIDENT"]
    for each in incidents:
        cells = f"{each.severity_score:.1f}", "yes" if each.alerted else "no"
        first, *rest = textwrap.wrap(printable(each.summary), width, break_on_hyphens=False)
        lines.append(_COLUMNS.format(*cells, f"{each.first_seen:%F %T}") + first)
        lines += [" " * len(header) + line for line in rest]
    return "\n".join([*lines, ""])
