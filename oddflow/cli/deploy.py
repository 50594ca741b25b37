"""`oddflow secrets` and `oddflow compile`"""

import os
import re
from pathlib import Path
from secrets import token_hex
from typing import Annotated

import typer

from oddflow.cli.options import Captures
from oddflow.cli.terminal import note
from oddflow.files import replace_file
from oddflow.settings import SettingsError

RANDOM = ("token", "grafana_password", "redis_password")
NAMES = (*RANDOM, "redis.conf", "redis_url")
SECRET_BYTES = 24
COMPILED_ON_FLOWS = 500


def secrets(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the files go.")],
    redis_at: Annotated[
        str,
        typer.Option(metavar="URL", help="Redis's URL with no password, to make redis_url from."),
    ] = "redis://127.0.0.1:6379",
    owners: Annotated[
        list[str] | None,
        typer.Option(
            "--owner",
            metavar="NAME=UID:GID",
            help="Let this user and group read one file. Needs root. Repeat it for several.",
        ),
    ] = None,
) -> None:
    """Make a token, and passwords for Redis and Grafana. Those that exist are kept."""
    readers = dict(map(_owner, owners or []))
    scheme, _, place = redis_at.strip().partition("://")
    if not place or "@" in place:
        raise SettingsError("--redis-at must look like redis://HOST:PORT or unix://PATH")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def write(name: str, text: str) -> None:
        before = os.umask(0o337 if name in readers else 0o377)  # private from its first byte
        try:
            replace_file(folder / name, text.encode())
        finally:
            os.umask(before)

    for name in RANDOM:
        if not (folder / name).exists():
            write(name, token_hex(SECRET_BYTES))
            note(f"Made {folder / name}")
    password = (folder / "redis_password").read_text(encoding="utf-8-sig").strip()
    if not re.fullmatch(r"[\w.~-]+", password, re.ASCII):  # it goes unquoted into both files
        raise SettingsError(f"{folder / 'redis_password'} must be letters, digits or . _ ~ -")
    write("redis.conf", f"requirepass {password}\n")
    write("redis_url", f"{scheme}://:{password}@{place}")
    for name, (user, group) in readers.items():
        os.chown(folder / name, user, group)


def _owner(text: str) -> tuple[str, tuple[int, int]]:
    found = re.fullmatch(r"(.+)=([0-9]{1,9}):([0-9]{1,9})", text.strip())
    if not found or found[1] not in NAMES:
        raise SettingsError(f"--owner must be NAME=UID:GID, with one of {', '.join(NAMES)}")
    return found[1], (int(found[2]), int(found[3]))


def compile(captures: Captures) -> None:
    """Compile every CPU kernel now, and not at its first use, by running it on some traffic."""
    from oddflow.captures import CaptureReader
    from oddflow.models.model import load
    from oddflow.models.neighbours.search import Neighbours
    from oddflow.models.presets import PRESETS
    from oddflow.service.capture.source import warm_up
    from oddflow.traffic.names.credentials import mask_credentials
    from oddflow.traffic.options import TrafficOptions
    from oddflow.training.sample import Sample
    from oddflow.training.train import Trainer

    options, preset = TrafficOptions(), PRESETS["default"]
    sample = Sample.draw(CaptureReader(captures, options), COMPILED_ON_FLOWS)
    warm_up(options)
    mask_credentials(sample.heads)
    load(device="cpu").warm_up()
    PRESETS["paper"].encode(sample.heads)
    Neighbours.fit(sample.heads).score(preset.encode(sample.heads))
    Trainer(sample, preset).fits["disenmamba"].seconds_needed()
