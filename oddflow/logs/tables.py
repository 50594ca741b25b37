"""Zeek's logs as tables: its own TSV, and what a spreadsheet makes of that."""

import re
from itertools import pairwise

import polars as pl

from oddflow.logs import zeek
from oddflow.logs.columns import Kind
from oddflow.logs.lines import TEXT, Parsed, joined

_SEPARATORS = "\t,;|"
# A line of Zeek's header or a comment, but not a spreadsheet's #N/A; or a bare row of names.
_HEADER = r'^#(?:[a-z]|\W|$)|(?:^|[\t,;|])[ "]*(?i:id[._]orig_h)[ "]*(?:[\t,;|]|$)'


class TableParser:
    """For one file, which may be several logs of any kinds joined end to end."""

    def __init__(self) -> None:
        self.has_flow_log = False  # even an empty one
        self._settings: dict[str, str] = {}  # from the lines of a header, such as #path
        self._names: list[str] = []  # of the columns, once there is a header
        self._separator = "\t"
        self._quoted = False
        self._kind: Kind | None = None

    def parse(self, lines: pl.DataFrame) -> Parsed:
        parsed = Parsed()
        no_digit_first = lines.with_row_index().filter((TEXT < "0") | (TEXT >= ":"))
        headers = no_digit_first.filter(TEXT.str.contains(_HEADER))["index"]
        for before, after in pairwise([-1, *headers, len(lines)]):
            if before >= 0:
                self._header(lines["text"][before])
            if after > before + 1:
                self._table(lines[before + 1 : after], parsed)
        return parsed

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

    def _table(self, lines: pl.DataFrame, parsed: Parsed) -> None:
        names, kind, separator = self._names, self._kind, self._separator
        if not names:
            parsed.reject(lines, pl.lit("it is not JSON, and no #fields line comes before it"))
        if kind is None:
            return
        quotes = separator != "\t" or self._quoted
        bare = TEXT.str.replace_all('"[^"]*"', "") if quotes else TEXT
        count = pl.col("count")
        lines = lines.with_columns(count=bare.str.count_matches(separator, literal=True) + 1)
        # A spreadsheet pads each row to the width of the #fields line.
        padded = (count == len(names) + 1) & TEXT.str.ends_with(separator)
        if lines.select(padded.any()).item():
            cut = pl.when(padded).then(TEXT.str.head(-1)).otherwise(TEXT)
            lines = lines.with_columns(text=cut, count=count - padded)
        sound = count == len(names)
        lines = parsed.keep(lines, sound, pl.format(f"it has {{}} fields, not {len(names)}", count))
        if quotes:
            cell = f'(?:"(?:[^"]|"")*"|[^"{separator}]*)'
            sound = TEXT.str.contains(f"^{cell}(?:[{separator}]{cell})*$")
            lines = parsed.keep(lines, sound, pl.lit("it has a quotation mark out of place"))
        if lines.is_empty():
            return
        places = {names.index(name): name for name in kind.fields if name in names}
        rows = pl.read_csv(
            joined(lines),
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
        parsed.add(kind, rows.select(line=lines["line"], **columns))
