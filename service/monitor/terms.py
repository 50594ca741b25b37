"""Times and domains as people type them into a search."""

from __future__ import annotations

import re
from datetime import UTC, datetime

from oddflow import durations
from oddflow.settings import SettingsError

MAX_NS = 2**63 - 1


def instant_ns(text: str, now: float) -> int:
    """An ISO 8601 date or time, in UTC unless it has a zone, or a length of time before `now`."""
    # In a URL, the plus of a time zone is a space unless it is escaped.
    clean = re.sub(r"(:[\d.]+) (\d\d:?\d\d)$", r"\1+\2", text.strip())
    try:
        time = datetime.fromisoformat(clean)
        seconds = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    except ValueError:
        try:
            seconds = now - durations.seconds(text)
        except SettingsError:
            raise SettingsError(
                f"{text!r} is not a time, such as 2027-03-01 14:00 or 24h"
            ) from None
    return min(max(round(seconds * 10**6) * 1000, 0), MAX_NS)


def domain(text: str) -> str:
    """As flow records have it. `*.Example.com.` and the defanged `example[.]com` are the same."""
    name = text.strip().replace("[.]", ".").removeprefix("*.").strip(".").lower()
    if not name:
        raise SettingsError(f"{text!r} is not a domain, such as example.com")
    try:
        return name if name.isascii() else name.encode("idna").decode()
    except UnicodeError:
        return name
