"""The text of a log -> checked rows of each kind. A bad line is counted, and costs only itself."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any

import orjson
import polars as pl

from oddflow.logs import eve, zeek
from oddflow.logs.columns import Kind
from oddflow.traffic.formats import text_encoding

BLOCK_CHARS = 8 << 20
MAX_LINE_CHARS = 16 << 20
MAX_NAMED = 10  # of the bad lines
# Polars' JSON parser recurses, so a line with more brackets than this is checked before it.
MAX_TRUSTED_BRACKETS = 256

Rows = tuple[Kind, pl.DataFrame]
_TEXT, _LINE = pl.col("text"), pl.col("line")
_SEPARATORS = "\t,;|"
# A line of Zeek's header or a comment, but not a spreadsheet's #N/A; or a bare row of names.
_HEADER = r'^#(?:[a-z]|\W|$)|(?:^|[\t,;|])[ "]*(?i:id[._]orig_h)[ "]*(?:[\t,;|]|$)'


class BadLines:
    def __init__(self) -> None:
        self.count = 0
        self.named: list[str] = []

    def add(self, file: str, lines: pl.DataFrame) -> None:
        """`lines` has each one's number in `line`, and `why`."""
        self.count += len(lines)
        for line, why in lines.select("line", "why").head(MAX_NAMED - len(self.named)).rows():
            self.named.append(f"{file}: line {line:,}: {why}")


def line_blocks(pieces: Iterator[memoryview]) -> Iterator[pl.DataFrame]:
    """Frames of `line`, the number, and `text`, without the lines that are blank."""
    first = next(filter(len, pieces), b"")
    decoder = codecs.getincrementaldecoder(text_encoding(first))("replace")
    texts = map(io.IncrementalNewlineDecoder(decoder, True).decode, chain([first], pieces))
    count = 0
    for block in _whole_lines(texts):
        # Polars would unpack bytes that start like compressed data, so these start with a newline.
        lines = pl.read_lines(block.encode(), name="text")[1:]
        numbered = lines.select(
            _TEXT.str.strip_chars(" \0\ufeff"), line=pl.int_range(1, pl.len() + 1) + count
        )
        count += len(lines)
        yield numbered.filter(_TEXT != "")


def _whole_lines(texts: Iterable[str]) -> Iterator[str]:
    """Each block has a newline before and after it."""
    parts, size = ["\n"], 0
    for text in texts:
        if size < BLOCK_CHARS or "\n" not in text:
            if size < BLOCK_CHARS + MAX_LINE_CHARS:  # the rest of an endless line is dropped
                parts.append(text)
                size += len(text)
            continue
        ending, _, rest = text.partition("\n")
        yield "".join([*parts, ending, "\n"])
        parts, size = ["\n", rest], len(rest)
    yield "".join([*parts, "\n"])


class LogParser:
    """For one file, which may be several logs of any kinds joined end to end."""

    def __init__(self, name: str, bad: BadLines) -> None:
        self.has_flow_log = False  # even an empty one
        self._name = name
        self._bad = bad
        self._settings: dict[str, str] = {}  # from the lines of a header, such as #path
        self._names: list[str] = []  # of the columns, once there is a header
        self._separator = "\t"
        self._quoted = False
        self._kind: Kind | None = None

    def parse(self, lines: pl.DataFrame) -> Iterator[Rows]:
        is_json = lines["text"].str.starts_with("{")
        yield from self._json(lines.filter(is_json))
        lines = lines.filter(~is_json)
        no_digit_first = lines.with_row_index().filter((_TEXT < "0") | (_TEXT >= ":"))
        headers = no_digit_first.filter(_TEXT.str.contains(_HEADER))["index"]
        for before, after in pairwise([-1, *headers, len(lines)]):
            if before >= 0:
                self._header(lines["text"][before])
            if after > before + 1:
                yield from self._table(lines[before + 1 : after])

    def _header(self, text: str) -> None:
        if not text.startswith("#"):
            self._settings, text = {}, f"#fields\t{text}"
        key, value = [*re.split(r"[^#\w]", text, maxsplit=1), ""][:2]
        if key == "#separator":
            self._settings = {}
        elif key in ("#path", "#unset_field", "#empty_field", "#set_separator"):
            self._settings[key] = value.strip(_SEPARATORS) if key != "#set_separator" else value[:1]
        elif key == "#fields":
            self._separator, self._quoted = max(_SEPARATORS, key=value.count), '"' in value
            names = (name.strip(' "').lower() for name in value.split(self._separator))
            self._names = [re.sub("^id_", "id.", name) for name in names]
            self._kind = self._kind_of_table()

    def _kind_of_table(self) -> Kind | None:
        if "#path" in self._settings:
            kind = zeek.KINDS.get(self._settings["#path"])
        else:
            as_json = "".join(f'"{name}":' for name in self._names)
            marked = (kind for kind in zeek.KINDS.values() if re.search(kind.marker, as_json))
            kind = next(marked, zeek.KINDS["conn"] if "proto" in self._names else None)
        self.has_flow_log |= kind is not None and kind.gives_flows
        return kind

    def _table(self, lines: pl.DataFrame) -> Iterator[Rows]:
        names, kind, separator = self._names, self._kind, self._separator
        if not names:
            self._reject(lines, pl.lit("it is not JSON, and no #fields line comes before it"))
        if kind is None:
            return
        quotes = separator != "\t" or self._quoted
        bare = _TEXT.str.replace_all('"[^"]*"', "") if quotes else _TEXT
        count = pl.col("count")
        lines = lines.with_columns(count=bare.str.count_matches(separator, literal=True) + 1)
        # A spreadsheet pads each row to the width of the #fields line.
        padded = (count == len(names) + 1) & _TEXT.str.ends_with(separator)
        if lines.select(padded.any()).item():
            cut = pl.when(padded).then(_TEXT.str.head(-1)).otherwise(_TEXT)
            lines = lines.with_columns(text=cut, count=count - padded)
        sound = count == len(names)
        lines = self._keep(lines, sound, pl.format(f"it has {{}} fields, not {len(names)}", count))
        if quotes:
            cell = f'(?:"(?:[^"]|"")*"|[^"{separator}]*)'
            sound = _TEXT.str.contains(f"^{cell}(?:[{separator}]{cell})*$")
            lines = self._keep(lines, sound, pl.lit("it has a quotation mark out of place"))
        if lines.is_empty():
            return
        places = {names.index(name): name for name in kind.fields if name in names}
        rows = pl.read_csv(
            _joined(lines),
            has_header=False,
            skip_lines=1,
            separator=separator,
            quote_char='"' if quotes else None,
            schema=dict.fromkeys(map(str, range(len(names))), pl.String),
            columns=sorted(places) or [0],
            null_values=[
                self._settings.get("#unset_field", "-"),
                self._settings.get("#empty_field", "(empty)"),
            ],
        )
        columns = {}
        for name, field in kind.fields.items():
            column = pl.col(str(names.index(name))) if name in names else pl.lit(None, pl.String)
            if isinstance(field.dtype, pl.List):
                column = column.str.split(self._settings.get("#set_separator") or ",")
            columns[name] = column
        yield from self._checked(kind, rows.select(line=lines["line"], **columns))

    def _json(self, lines: pl.DataFrame) -> Iterator[Rows]:
        if lines.is_empty():
            return
        if lines["text"].str.ends_with(",").any():
            lines = lines.with_columns(_TEXT.str.strip_suffix(","))
        is_eve = lines["text"].str.contains('"event_type"', literal=True)
        for rest, kinds in (
            (lines.filter(is_eve), eve.KINDS),
            (lines.filter(~is_eve), zeek.KINDS.values()),
        ):
            for kind in kinds:
                marked = rest["text"].str.contains(kind.marker)
                if marked.any():
                    yield from self._json_of_kind(kind, rest.filter(marked))
                    rest = rest.filter(~marked)
            whole = _TEXT.str.ends_with("}") & _TEXT.str.contains('"(?:ts|event_type)"')
            self._keep(rest, whole, pl.lit("it is not a whole line of Zeek's or Suricata's"))

    def _json_of_kind(self, kind: Kind, lines: pl.DataFrame) -> Iterator[Rows]:
        long = lines["text"].filter(lines["text"].str.len_bytes() > 2 * MAX_TRUSTED_BRACKETS)
        rows = None
        if not (long.str.count_matches(r"[\[{]") > MAX_TRUSTED_BRACKETS).any():
            with suppress(pl.exceptions.PolarsError):
                rows = _read_json(kind, lines, strict=True)
        if rows is None:
            valid = pl.Series([_is_json(text) for text in lines["text"]])
            lines = self._keep(lines, pl.lit(valid), pl.lit("it is not valid JSON"))
            if lines.is_empty():
                return
            rows = _read_json(kind, lines, strict=False)
        yield from self._checked(kind, rows)

    def _checked(self, kind: Kind, rows: pl.DataFrame) -> Iterator[Rows]:
        fields = kind.fields
        parsed = rows.with_columns(
            field.parse(pl.col(name)).alias(name) for name, field in fields.items() if field.parse
        )
        for name, field in fields.items():
            if parsed[name].null_count() > (0 if field.required else rows[name].null_count()):
                bad = parsed[name].is_null() & (rows[name].is_not_null() | field.required)
                value = pl.format(
                    f"{name} cannot be '{{}}'", pl.col(name).cast(pl.String).str.head(40)
                )
                self._reject(rows.filter(bad), value.fill_null(f"it has no {name}"))
                rows, parsed = rows.filter(~bad), parsed.filter(~bad)
        if len(parsed):
            self.has_flow_log |= kind.gives_flows
            yield kind, kind.convert(parsed)

    def _keep(self, lines: pl.DataFrame, sound: pl.Expr, why: pl.Expr) -> pl.DataFrame:
        mask = lines.select(sound).to_series()
        if mask.all():
            return lines
        self._reject(lines.filter(~mask), why)
        return lines.filter(mask)

    def _reject(self, lines: pl.DataFrame, why: pl.Expr) -> None:
        self._bad.add(self._name, lines.select("line", why=why))


def _joined(lines: pl.DataFrame) -> bytes:
    joined: bytes = pl.Series([""]).append(lines["text"]).str.join("\n").cast(pl.Binary).item()
    return joined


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
    rows = pl.read_ndjson(_joined(lines), schema=types, ignore_errors=not strict)
    return rows.select(line=lines["line"], **columns)


def _dtype(tree: Any) -> Any:
    if isinstance(tree, dict):
        return pl.Struct({name: _dtype(value) for name, value in tree.items()})
    return tree
