"""JSON Lines from bytes that were cut anywhere."""

from collections.abc import Iterable, Iterator

JSON_LINES = "application/x-ndjson"


def split_lines(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """The lines that each chunk completes, without their newlines."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        if lines:
            yield lines
