"""Flows and results as text for people."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from oddflow.cli.terminal import note, printable, write

Record = Mapping[str, Any]

# Wide enough for IPv4, so that most tables keep one shape from the first batch on.
_ENDPOINT = len("255.255.255.255:65535")
_FATES = {
    "early_heads": "ended early",
    "evicted_flows": "evicted",
    "lost_windows": "windows given up",
}

NO_WINDOWS = (
    "Training saw too few long flows to judge later windows of them, so those get no score. "
    "Train on a longer capture, with whole flows."
)


class FlowTable:
    """Printed batch by batch. A column widens when it must, and never narrows."""

    def __init__(self) -> None:
        self._widths = [0, len("IPv6-ICMP"), _ENDPOINT, _ENDPOINT]
        self._started = False

    def show(self, records: Sequence[Record]) -> None:
        if not records:
            return
        header = ["TIME (UTC)", "PROTO", "SOURCE", "DESTINATION", "FLOW ID"]
        rows = [_flow_cells(record) for record in records]
        if "duration" in records[0]:
            header += ["SECONDS", "BYTES SENT", "RECEIVED", "APP", "NAME"]
            rows = [row + _total_cells(each) for row, each in zip(rows, records, strict=True)]
        if not self._started:
            rows, self._started = [header, *rows], True
        self._widths = _widths(rows, self._widths)
        _print(list(_lines(rows, self._widths)))


def show_results(records: Sequence[Record]) -> None:
    """Each flow on a line, with its reasons under it."""
    if not records:
        return
    detectors = list(records[0]["scores"])
    header = ["SCORE", "ODD", "TIME (UTC)", "PROTO", "SOURCE", "DESTINATION", "FLOW ID"]
    with_windows = any(record["window"] for record in records)
    rows = [header + ["WINDOW"] * with_windows + [name.upper() for name in detectors]]
    for record in records:
        verdict = {True: "yes", False: "no", None: "?"}[record["anomalous"]]
        scores = [_score(record["scores"][name]) for name in detectors]
        window = [str(record["window"] or "head")] * with_windows
        rows.append([_score(record["score"]), verdict, *_flow_cells(record), *window, *scores])
    top, *others = _lines(rows, _widths(rows))
    lines = [top]
    for line, record in zip(others, records, strict=True):
        lines += [line, *(f"{'':12}{reason['text']}" for reason in record["reasons"])]
    _print([printable(line) for line in lines])


def show_summary(summary: Record) -> None:
    """What was read, what was left out and why. It goes to standard error."""
    parts = [_count(summary["packets"], "packet"), _count(summary["flows"], "flow")]
    if summary["flows"] and not summary["packets"]:  # from logs
        del parts[0]
    if summary["windows"]:
        parts.append(_count(summary["windows"], "later window"))
    if summary.get("anomalous") is not None:
        parts.append(f"{summary['anomalous']:,} anomalous")
    for key, fate in _FATES.items():
        if summary[key]:
            parts.append(f"{summary[key]:,} {fate} to save memory")
    note(", ".join(parts))
    if skipped := [f"{why} {count:,}" for why, count in summary["skipped"].items() if count]:
        note(f"Packets skipped: {', '.join(skipped)}")
    for text in summary["notes"]:
        note(text)


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def _flow_cells(record: Record) -> list[str]:
    source = _endpoint(record["src_ip"], record.get("src_port"))
    destination = _endpoint(record["dest_ip"], record.get("dest_port"))
    if "icmp_type" in record:
        destination += f" type {record['icmp_type']}"
    time = record["timestamp"][: len("2027-01-02T07:00:01.250")].replace("T", " ")
    return [time, record["proto"], source, destination, str(record["flow_id"])]


def _total_cells(record: Record) -> list[str]:
    return [
        f"{record['duration']:7.3f}",
        f"{record['bytes_toserver']:10,}",
        f"{record['bytes_toclient']:10,}",
        printable(record["app_proto"] or "-"),
        printable(record["name"] or "-"),
    ]


def _endpoint(address: str, port: int | None) -> str:
    if port is None:
        return address
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _score(score: float | None) -> str:
    return "    -" if score is None else f"{score:5.1f}"


def _widths(rows: Sequence[Sequence[str]], least: Sequence[int] = ()) -> list[int]:
    widest = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [max(pair) for pair in zip_longest(widest, least, fillvalue=0)]


def _lines(rows: Sequence[Sequence[str]], widths: Sequence[int]) -> Iterator[str]:
    layout = "  ".join(f"%-{width}s" for width in widths)
    return ((layout % tuple(row)).rstrip() for row in rows)


def _print(lines: Sequence[str]) -> None:
    write(("\n".join(lines) + "\n").encode())
