"""What a tap tells the other roles of itself."""

from __future__ import annotations

from contextlib import suppress

from pydantic import BaseModel, Field, ValidationError

from oddflow.service.bus import Bus, Group


class TapStatus(BaseModel):
    name: str = Field(description="The interface, pipe or folder.")
    host: str
    up: bool
    packets: int = Field(description="Read since the tap started.")
    packets_dropped: dict[str, int] = Field(description="Lost before they were read, by reason.")
    flows_shed: int
    warnings: dict[str, str] = Field(description="What is wrong now, by kind.")


def taps_on(bus: Bus) -> list[TapStatus]:
    taps = []
    for status in bus.members(Group.TAPS):
        with suppress(ValidationError):  # from another version
            taps.append(TapStatus.model_validate_json(status))
    return sorted(taps, key=lambda tap: (tap.host, tap.name))
