"""A flow's packets in the terminal: a hex dump that marks the odd bytes, then the dissection."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from oddflow.cli.terminal import printable

Packet = Mapping[str, Any]

ROW_BYTES = 16
LEADING_BYTES = 64  # always shown; later rows only if they have heat
LONGEST_LINE = 120
# Heat is a share of the flow's oddest field, or of this much, so that a normal flow stays cool.
LEAST_FULL_HEAT = 4.0
STEPS = (0.1, 0.25, 0.5, 0.75)
MARKS = " .+*#"
STYLES = ("", "yellow", "black on yellow", "bright_white on red", "bold bright_white on red")


def show_packets(packets: Sequence[Packet], with_heat: bool) -> None:
    lines = [*heat_map(packets, with_heat), *_dissection(packets)]
    Console(soft_wrap=True).print(Text("\n").join(lines))


def heat_map(packets: Sequence[Packet], with_heat: bool) -> Iterator[Text]:
    every = [field["oddness"] for packet in packets for field in packet["fields"]]
    full = max([LEAST_FULL_HEAT, *every])
    if with_heat:
        key = [Text(f"xx{mark}", style) for mark, style in zip(MARKS, STYLES, strict=True)]
        yield Text.assemble("\nBytes from the IP header on, usual to odd: ", Text(" ").join(key))
    for packet in packets:
        data = bytes.fromhex(packet["bytes"])
        heat = [0] * len(data)
        named: dict[str, int] = {}
        for field in packet["fields"]:  # the oddest come first
            if level := bisect_right(STEPS, field["oddness"] / full):
                named.setdefault(field["field"], level)
                for at in range(field["start"], min(field["stop"], len(data))):
                    heat[at] = max(heat[at], level)
        odd = [Text(f"  {name}{MARKS[level]}", STYLES[level]) for name, level in named.items()]
        yield Text.assemble(_title(packet), *odd)
        yield from _rows(data, heat)


def _title(packet: Packet) -> Text:
    title = f"Packet {packet['packet']}, from the {packet['from']}, {packet['length']:,} bytes"
    return Text.assemble("\n", (title, "bold"))


def _rows(data: bytes, heat: list[int]) -> Iterator[Text]:
    skipping = False
    for start in range(0, len(data), ROW_BYTES):
        row, levels = data[start : start + ROW_BYTES], heat[start : start + ROW_BYTES]
        if start >= LEADING_BYTES and not any(levels):
            if not skipping:
                yield Text("  ...", "dim")
            skipping = True
            continue
        skipping = False
        digits, letters = Text(), Text()
        for byte, level in zip(row, levels, strict=True):
            digits.append(f"{byte:02x}{MARKS[level]}", STYLES[level])
            letters.append(chr(byte) if 32 <= byte < 127 else ".", STYLES[level])
        padding = "   " * (ROW_BYTES - len(row))
        yield Text.assemble((f"  {start:04x}  ", "dim"), digits, padding, " ", letters)


def _dissection(packets: Sequence[Packet]) -> Iterator[Text]:
    for packet in packets:
        if packet["layers"]:
            yield _title(packet)
        for layer in packet["layers"] or ():
            yield Text(f"  {printable(layer['name'].upper())}", "bold")
            for line in map(printable, layer["fields"]):
                cut = line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]}..."
                yield Text(f"    {cut}")
