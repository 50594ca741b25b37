"""The text of a log in blocks of lines, and what is made of one. A bad line costs only itself."""

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import chain

import polars as pl

from oddflow.logs.columns import Kind
from oddflow.traffic.formats import text_encoding

BLOCK_CHARS = 8 << 20
MAX_LINE_CHARS = 16 << 20
MAX_NAMED = 10  # of the bad lines

TEXT = pl.col("text")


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
            TEXT.str.strip_chars(" \0\ufeff"), line=pl.int_range(1, pl.len() + 1) + count
        )
        count += len(lines)
        yield numbered.filter(TEXT != "")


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


def joined(lines: pl.DataFrame) -> bytes:
    text: bytes = pl.Series([""]).append(lines["text"]).str.join("\n").cast(pl.Binary).item()
    return text


class Parsed:
    """The checked rows of one block, and its bad lines."""

    def __init__(self) -> None:
        self.rows: list[tuple[Kind, pl.DataFrame]] = []
        self.bad: list[pl.DataFrame] = []

    def add(self, kind: Kind, rows: pl.DataFrame) -> None:
        """Takes each field as it was written, and the `line`."""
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
                self.reject(rows.filter(bad), value.fill_null(f"it has no {name}"))
                rows, parsed = rows.filter(~bad), parsed.filter(~bad)
        if len(parsed):
            self.rows.append((kind, kind.convert(parsed)))

    def keep(self, lines: pl.DataFrame, sound: pl.Expr, why: pl.Expr) -> pl.DataFrame:
        mask = lines.select(sound).to_series()
        if mask.all():
            return lines
        self.reject(lines.filter(~mask), why)
        return lines.filter(mask)

    def reject(self, lines: pl.DataFrame, why: pl.Expr) -> None:
        self.bad.append(lines.select("line", why=why))
