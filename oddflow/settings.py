"""The settings file: one flat TOML table, whose keys are the long names of options."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from oddflow.errors import OddflowError

Setting = str | list[str]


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
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from None

    settings: dict[str, Setting] = {}
    for name, value in table.items():
        key = setting_key(name)
        if isinstance(value, dict):
            raise SettingsError(f"{path}: [{name}] is a section; put every key at the top level")
        if key not in known:
            raise SettingsError(f"{path}: unknown key {name!r}{_suggestion(key, known)}")
        if key in settings:
            raise SettingsError(f"{path}: {key} is set twice")
        settings[key] = [_text(item) for item in value] if isinstance(value, list) else _text(value)
    return settings


def clean_token(token: str | None) -> str | None:
    """Secrets from files often end in a newline. No message here may quote the token."""
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise SettingsError("the token must be printable ASCII")
    return token or None


def _text(value: object) -> str:
    return str(value).strip()


def _suggestion(key: str, known: Collection[str]) -> str:
    from difflib import get_close_matches

    return "".join(f"; did you mean {match}?" for match in get_close_matches(key, known, n=1))
