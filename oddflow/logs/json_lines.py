"""Lines of JSON, of Zeek's or Suricata's. Each says for itself what kind it is."""

from contextlib import suppress
from itertools import pairwise
from typing import Any

import orjson
import polars as pl

from oddflow.logs import eve, zeek
from oddflow.logs.columns import Kind
from oddflow.logs.lines import TEXT, Parsed, joined

# Polars' JSON parser recurses, so a line with more brackets than this is checked before it.
MAX_TRUSTED_BRACKETS = 256


def parse_json(lines: pl.DataFrame) -> Parsed:
    parsed = Parsed()
    if lines["text"].str.ends_with(",").any():
        lines = lines.with_columns(TEXT.str.strip_suffix(","))
    is_eve = lines["text"].str.contains('"event_type"', literal=True)
    for rest, kinds in (
        (lines.filter(is_eve), eve.KINDS),
        (lines.filter(~is_eve), zeek.KINDS.values()),
    ):
        for kind in kinds:
            marked = rest["text"].str.contains(kind.marker)
            if marked.any():
                _parse_kind(kind, rest.filter(marked), parsed)
                rest = rest.filter(~marked)
        whole = TEXT.str.ends_with("}") & TEXT.str.contains('"(?:ts|event_type)"')
        parsed.keep(rest, whole, pl.lit("it is not a whole line of Zeek's or Suricata's"))
    return parsed


def _parse_kind(kind: Kind, lines: pl.DataFrame, parsed: Parsed) -> None:
    long = lines["text"].filter(lines["text"].str.len_bytes() > 2 * MAX_TRUSTED_BRACKETS)
    rows = None
    if not (long.str.count_matches(r"[\[{]") > MAX_TRUSTED_BRACKETS).any():
        with suppress(pl.exceptions.PolarsError):
            rows = _read_json(kind, lines, strict=True)
    if rows is None:
        valid = pl.Series([_is_json(text) for text in lines["text"]])
        lines = parsed.keep(lines, pl.lit(valid), pl.lit("it is not valid JSON"))
        if lines.is_empty():
            return
        rows = _read_json(kind, lines, strict=False)
    parsed.add(kind, rows)


def _is_json(text: str) -> bool:
    try:
        orjson.dumps(orjson.loads(text))  # which refuses deep nesting
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return False
    return True


def _read_json(kind: Kind, lines: pl.DataFrame, strict: bool) -> pl.DataFrame:
    """Unless `strict`, numbers are read as text, so that each field's own check finds the fault."""
    sample, schema, columns = "".join(lines["text"].head(8)), dict[str, Any](), {}
    for name, field in kind.fields.items():
        flat = (key for key in (name, name.replace(".", "_")) if f'"{key}"' in sample)
        path = [key] if (key := next(flat, None)) else name.split(".")
        level, column = schema, pl.col(path[0])
        for parent, child in pairwise(path):
            level, column = level.setdefault(parent, {}), column.struct.field(child)
        level[path[-1]] = field.dtype if strict or not field.parse else pl.String
        columns[name] = column
    types = {name: _dtype(value) for name, value in schema.items()}
    rows = pl.read_ndjson(joined(lines), schema=types, ignore_errors=not strict)
    return rows.select(line=lines["line"], **columns)


def _dtype(tree: Any) -> Any:
    if isinstance(tree, dict):
        return pl.Struct({name: _dtype(value) for name, value in tree.items()})
    return tree
