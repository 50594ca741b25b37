"""What the API takes and gives of incidents and suppressions."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from oddflow.service.bus.findings import Origin
from oddflow.service.gateway.schemas import Flow

Detector = Literal["disenmamba", "freeup", "neighbours", "fan_out", "rate", "beacon"]
Direction = Literal["inbound", "outbound", "internal", "external"]
Verdict = Literal["normal", "confirmed"]
Port = Annotated[int, Field(ge=0, le=65535, strict=True)]
Text = Annotated[str, Field(max_length=500)]

_SHARED = "Null where its flows differ."


class Example(Flow):
    score: float | None = Field(  # type: ignore[assignment]
        description="Null for an example that a host detector kept from an earlier batch."
    )
    has_packets: bool
    provisional: bool = Field(description="Its final result has not come yet.")


class IncidentReply(BaseModel):
    id: int
    first_seen: str = Field(description="Packet time, as in EVE.")
    last_seen: str
    severity: int = Field(description="From 1, the highest, to 3.")
    severity_score: float = Field(description="What is compared with the alerting level.")
    score: float = Field(description="The highest score of its flows and host findings.")
    scores: dict[str, float] = Field(description="The highest score from each detector.")
    detectors: list[Detector] = Field(description="Those that found it. The first one leads.")
    signature: str
    signature_id: int
    summary: str
    direction: Direction
    origin: Origin
    proto: str | None = Field(description=_SHARED)
    src_ip: str | None = Field(description=_SHARED)
    dest_ip: str | None = Field(description=_SHARED)
    dest_port: int | None = Field(description=f"{_SHARED} Null too for a protocol without ports.")
    flows: int
    reasons: list[str]
    alerted: bool
    verdict: Verdict | None
    model: str
    examples: list[Example] = Field(description="The oddest first.")


class Incidents(BaseModel):
    alerts: list[IncidentReply]
    total: int = Field(description="How many match, on all pages.")
    level: float = Field(description="The severity score at which the tap's incidents alert now.")


class VerdictChange(BaseModel, extra="forbid"):
    verdict: Verdict | None


class NewSuppression(BaseModel, extra="forbid"):
    """A flow must match every field that is given. Give at least one of the first six."""

    ip: Text | None = Field(default=None, description="An address or subnet, at either end.")
    src_ip: Text | None = Field(default=None, description="An address or subnet.")
    dest_ip: Text | None = Field(default=None, description="An address or subnet.")
    dest_port: Port | Text | None = Field(default=None, description="Such as 53 or 8000-8099.")
    proto: Text | None = Field(default=None, description="A name, such as TCP, or a number.")
    detector: Text | None = None
    comment: Text | None = None
    expires: Text | None = Field(
        default=None, description="An ISO 8601 time, or a length of time from now such as 7d."
    )


class Suppression(BaseModel):
    id: str
    source: Literal["api", "file"] = Field(description="Only a rule from the API can be deleted.")
    ip: str | None
    src_ip: str | None
    dest_ip: str | None
    dest_port: int | str | None = Field(description="A port, or a range as text.")
    proto: str | None
    detector: Detector | None
    comment: str
    expires: str | None
    suppressed: int = Field(description="Flows and host findings that this rule has held back.")


class Suppressions(BaseModel):
    suppressions: list[Suppression]
    suppressed: int = Field(description="By all rules, past and present.")
    file_error: str | None = Field(description="Why the last edit of the file is not in effect.")
