"""Sorting any number of rows by `time_ns` in bounded memory."""

import io
import os
from collections.abc import Iterator
from tempfile import TemporaryFile, gettempdir
from typing import IO

import polars as pl

from oddflow.errors import LimitError

RUN_ROWS = 1 << 18  # sorted at once
PAGE_ROWS = 1 << 13  # read back at once; the merge holds at most one page of each run
BATCH_ROWS = 1 << 16


class Sorter:
    """Sorted runs wait in a temporary file, which has no name and goes with the process."""

    def __init__(self) -> None:
        self.rows = 0
        self._run: list[pl.DataFrame] = []
        self._file: IO[bytes] | None = None
        self._pages: list[tuple[int, int, int]] = []  # the first time, offset and size of each

    def add(self, rows: pl.DataFrame) -> None:
        self.rows += len(rows)
        self._run.append(rows)
        if sum(map(len, self._run)) >= RUN_ROWS:
            self._spill()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def batches(self) -> Iterator[pl.DataFrame]:
        if self._file is None:
            yield from _sorted(self._run).iter_slices(BATCH_ROWS) if self._run else ()
            return
        if self._run:
            self._spill()
        held: list[pl.DataFrame] = []
        for count, (first_ns, offset, size) in enumerate(sorted(self._pages), 1):
            if count % (BATCH_ROWS // PAGE_ROWS) == 0:
                rows = _sorted(held)
                ready = int(rows["time_ns"].search_sorted(first_ns, "right"))
                yield from rows[:ready].iter_slices(BATCH_ROWS)
                held = [rows[ready:]]
            held.append(pl.read_ipc(os.pread(self._file.fileno(), size, offset)))
        yield from _sorted(held).iter_slices(BATCH_ROWS)

    def _spill(self) -> None:
        try:
            self._file = self._file or TemporaryFile()  # noqa: SIM115
            for page in _sorted(self._run).iter_slices(PAGE_ROWS):
                page.write_ipc(packed := io.BytesIO(), compression="lz4")
                offset = self._file.tell()
                self._pages.append(
                    (page["time_ns"][0], offset, self._file.write(packed.getvalue()))
                )
            self._file.flush()
        except OSError as error:
            raise LimitError(
                f"logs are sorted in {gettempdir()}, which failed: {error.strerror}."
                " Set TMPDIR to a folder with room"
            ) from None


def _sorted(parts: list[pl.DataFrame]) -> pl.DataFrame:
    """Empties `parts`."""
    rows = pl.concat(parts)
    parts.clear()
    return rows.sort("time_ns", maintain_order=True)
