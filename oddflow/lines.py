"""Lines from bytes that were cut anywhere."""

from collections.abc import Iterable, Iterator

JSON_LINES = "application/x-ndjson"


def split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Each whole line, without its newline."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
