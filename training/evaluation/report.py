"""An evaluation as one HTML file, which needs no other file, no script and no network."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Mapping
from html import escape

from oddflow.training.evaluation import plots
from oddflow.training.evaluation.compare import Columns, Evaluation
from oddflow.training.evaluation.tables import LEGEND, Table, class_tables, summary_tables

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>oddflow evaluation</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem;
 color: #1b1b1b; background: #fff }
h2 { margin: 2.5rem 0 .5rem; overflow-wrap: anywhere }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 1rem }
th, td { padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #ddd }
tr > :first-child { text-align: left; padding-left: 0 }
img { width: 100% }
</style>
<h1>oddflow evaluation</h1>"""


def page(
    subject: str, evaluation: Evaluation, normal: Columns, classes: Mapping[str, Columns]
) -> bytes:
    overview = plots.overview(normal, list(classes.values()), evaluation["false_alarms"])
    parts = [
        HEAD,
        f"<p>{escape(subject)}</p>",
        f"<p>{'<br>'.join(map(escape, LEGEND))}</p>",
        *map(_table, summary_tables(evaluation)),
        _image(overview, "Mean ROC curves, and realised against set false alarms"),
    ]
    for table, columns in zip(class_tables(evaluation), classes.values(), strict=True):
        picture = plots.one_class(normal, columns)
        parts += [_table(table), _image(picture, f"ROC curves and scores for {table.title}")]
    return "\n".join(parts).encode()


def _table(table: Table) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = row("th", table.header) + "".join(row("td", cells) for cells in table.rows)
    return f"<h2>{escape(table.title)}</h2>\n<table>{rows}</table>"


def _image(png: bytes, description: str) -> str:
    return (
        f'<img alt="{escape(description)}" src="data:image/png;base64,{b64encode(png).decode()}">'
    )
