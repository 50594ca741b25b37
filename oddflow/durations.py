"""Lengths of time, as people type them."""

import re

from oddflow.settings import SettingsError

UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}
LONGEST_SECONDS = 3650 * UNITS["day"]
_SPELLINGS = {
    spelling: size
    for unit, size in UNITS.items()
    for spelling in (unit[0], unit[:3], unit, f"{unit}s")
}
_PART = re.compile(r"([0-9]+(?:\.[0-9]+)?) *([a-z]+) *")


def seconds(text: str) -> float:
    """Reads `90s`, `1h30m` or `7 days`. A number alone is refused: it could mean any of them."""
    clean = text.strip().lower()
    parts = _PART.findall(clean)
    if not parts or _PART.sub("", clean) or any(unit not in _SPELLINGS for _, unit in parts):
        raise SettingsError(f"{text!r} is not a length of time, such as 90s, 15m, 24h or 7d")
    total = sum(float(number) * _SPELLINGS[unit] for number, unit in parts)
    if not 0 < total <= LONGEST_SECONDS:
        raise SettingsError(f"{text!r} must be more than nothing, and ten years at most")
    return total
