"""The settings file: one flat TOML table, whose keys are the long names of options."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from oddflow.errors import OddflowError


class Setting(NamedTuple):
    value: str | list[str]
    place: str  # the file and the line


class SettingsError(OddflowError):
    """A setting cannot be used as given."""


def setting_key(name: str) -> str:
    """`--false-alarm-rate`, `false_alarm_rate` and `False-Alarm-Rate` are one key."""
    return name.strip().lstrip("-").replace("-", "_").lower()


def variable_name(key: str) -> str:
    return f"ODDFLOW_{key.upper()}"


def read_settings(path: Path, known: Collection[str]) -> dict[str, Setting]:
    """Values come back as text, so that each option checks them as it checks a typed one."""
    import tomllib  # most runs have no file, and `--help` must be instant

    try:
        text = path.read_text(encoding="utf-8-sig")
        # Without a newline after it, a fault in the last line would be given no line number.
        table = tomllib.loads(text + "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        cause = str(error).replace("Cannot overwrite a value", "a key is set twice")
        raise SettingsError(f"{path} is not valid TOML: {cause}") from None

    settings: dict[str, Setting] = {}
    for name, value in table.items():
        key, place = setting_key(name), _place(path, text, name)
        if isinstance(value, dict):
            raise SettingsError(f"{place}: [{name}] is a section; put every key at the top level")
        if key not in known:
            raise SettingsError(f"{place}: unknown key {name!r}{_suggestion(key, known)}")
        if key in settings:
            raise SettingsError(f"{place}: {key} is set twice")
        texts = [_text(item) for item in value] if isinstance(value, list) else _text(value)
        settings[key] = Setting(texts, place)
    return settings


def clean_token(token: str | None) -> str | None:
    """Secrets from files often end in a newline. No message here may quote the token."""
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise SettingsError("the token must be printable ASCII")
    return token or None


def _place(path: Path, text: str, name: str) -> str:
    """tomllib does not say where a key was. One that is written with escapes gets no line."""
    key = re.compile(rf"""[ \t\[]*["']?{re.escape(name)}["']?[ \t]*[=.\]]""")
    lines = (number for number, line in enumerate(text.split("\n"), 1) if key.match(line))
    return next((f"{path}, line {number}" for number in lines), str(path))


def _text(value: object) -> str:
    return str(value).strip()


def _suggestion(key: str, known: Collection[str]) -> str:
    from difflib import get_close_matches

    return "".join(f"; did you mean {match}?" for match in get_close_matches(key, known, n=1))
