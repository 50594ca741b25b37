"""Writing to the terminal. Results go to standard output, and all else to standard error."""

import sys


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
