"""A hunt as one HTML file, which has no script and loads nothing."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files

import jinja2

from oddflow.behaviour import wording
from oddflow.hunting import Hunt
from oddflow.incidents.incident import Incident
from oddflow.traffic.stream import Summary

MAX_SHOWN, MAX_ON_TIMELINE = 200, 30
TICKS = 5


def report(found: Hunt, summary: Summary, inputs: Sequence[str], has_model: bool) -> str:
    shown = [each for at, each in enumerate(found.incidents) if at < MAX_SHOWN or each.alerted]
    drawn = shown[:MAX_ON_TIMELINE]
    times = [time for each in drawn for time in (each.first_seen, each.last_seen)]
    start, end = min(times, default=datetime.min), max(times, default=datetime.min)

    def percent(time: datetime) -> float:
        return round(
            100 * (time - start).total_seconds() / max((end - start).total_seconds(), 1), 2
        )

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "percent": percent,
        "size": wording.size,
        "counted": wording.counted,
        "time": lambda time: f"{time:%F %T}",
        "bars": _bars,
    }
    page = environment.from_string(files("oddflow").joinpath("report.html").read_text("utf-8"))
    return page.render(
        found=found,
        summary=summary,
        inputs=inputs,
        has_model=has_model,
        shown=shown,
        drawn=drawn,
        ticks=[start + (end - start) * tick / (TICKS - 1) for tick in range(TICKS)],
    )


def _bars(incident: Incident) -> list[tuple[float, float]]:
    """Where each step of its timeline lies, and how high it is, both in percent."""
    steps = incident.timeline
    by_bytes = incident.detectors[0] in ("upload", "download", "long_connection")
    values = [
        step.bytes_toserver + step.bytes_toclient if by_bytes else step.flows for step in steps
    ]
    if sum(map(bool, values)) < 3:
        return []
    length = steps[-1].time - steps[0].time
    return [
        (round(99 * ((step.time - steps[0].time) / length), 2), round(100 * value / max(values), 1))
        for step, value in zip(steps, values, strict=True)
    ]
