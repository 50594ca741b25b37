"""The options of a tap. The command line shows these, so this imports nothing heavy."""

import socket
import stat
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from oddflow.chunks import STDIN, display_name
from oddflow.settings import SettingsError

MAX_SENSOR_NAME = 255


@dataclass(frozen=True)
class TapOptions:
    interface: Annotated[
        str | None,
        typer.Option(
            "--interface",
            "-i",
            metavar="IF",
            help="Capture on this network interface. Needs Linux and CAP_NET_RAW.",
        ),
    ] = None
    filter: Annotated[
        str | None,
        typer.Option(metavar="BPF", help="What --interface captures, in tcpdump's language."),
    ] = None
    follow: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Read the captures in this folder as they grow and rotate."
        ),
    ] = None
    live: Annotated[
        bool,
        typer.Option(
            "--live",
            help="The input is a tap and is never made to wait, though it is a file or its "
            "packet times are old.",
        ),
    ] = False
    buffer_mib: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, help="A tap's memory for flows that wait for a worker, in MiB."
        ),
    ] = 256
    sensor_name: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Names this sensor in its flow records and incidents.  [default: the host name]",
        ),
    ] = None

    @property
    def sensor(self) -> str:
        return (self.sensor_name or "").strip() or socket.gethostname()


def check_tap(options: TapOptions, paths: Sequence[Path], only_pipes: bool) -> None:
    """Refuse at once what cannot work. With `only_pipes`, as for `serve`, no input is needed."""
    given = {"--interface": options.interface, "--follow": options.follow, "a capture": paths}
    named = [name for name, value in given.items() if value]
    if len(named) > 1:
        raise SettingsError(f"{' and '.join(named)} exclude each other: a process reads one")
    if options.interface == "":
        raise SettingsError("--interface needs a name")
    if not options.sensor.isprintable() or len(options.sensor) > MAX_SENSOR_NAME:
        raise SettingsError(f"--sensor-name takes up to {MAX_SENSOR_NAME} printable characters")
    if not named and (options.live or not only_pipes):
        raise SettingsError("say what to read: --interface IF, --follow DIR, - or a capture")
    if options.filter and not options.interface:
        raise SettingsError("--filter needs --interface; give it to the program that captures")
    if options.interface:
        from oddflow.service.capture.device import check_interface

        check_interface(options.interface, options.filter)
    if options.follow and not stat.S_ISDIR(options.follow.stat().st_mode):
        raise SettingsError(f"--follow needs a folder, which {display_name(options.follow)} is not")
    if only_pipes or options.live:
        for path in paths:
            _check_pipe(path, options.live)


def _check_pipe(path: Path, may_be_file: bool) -> None:
    if path == STDIN and sys.stdin.isatty():
        raise SettingsError("standard input is a terminal; try: tcpdump -U -w - | oddflow ...")
    mode = stat.S_IFIFO if path == STDIN else path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise SettingsError(f"{display_name(path)} is a folder: give it to --follow")
    if stat.S_ISREG(mode) and not may_be_file:
        raise SettingsError(
            f"{display_name(path)} is no pipe: give it to `oddflow score`, or add --live"
        )
