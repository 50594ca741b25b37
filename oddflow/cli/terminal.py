"""Writing to the terminal. Results go to standard output, and all else to standard error."""

import sys
from typing import Self


def printable(text: str) -> str:
    """File names and bytes from the wire must not move the cursor or start a new line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def write(data: bytes) -> None:
    """Flushed at once, so that the reader of a pipe sees each batch as it is made."""
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


class Counter:
    """A running count on one line of standard error, if that is a terminal. It leaves no trace."""

    def __init__(self, what: str, shown: bool = True) -> None:
        self._what = what
        self._shown = shown and sys.stderr.isatty()
        self._count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._show("")

    def add(self, count: int) -> None:
        self.set(self._count + count)

    def set(self, count: int) -> None:
        self._count = count
        self._show(f"{self._count:,} {self._what}")

    def _show(self, text: str) -> None:
        if self._shown:
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
