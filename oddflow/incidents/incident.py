"""An incident: the detections that tell one story. This is its form in the API and in `hunt`."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainSerializer


def timestamp(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%S.%f%z}"


Time = Annotated[datetime, PlainSerializer(timestamp, str)]
Origin = Literal["tap", "file", "upload"]
Direction = Literal["inbound", "outbound", "internal", "external"]
Verdict = Literal["normal", "confirmed"]

_SHARED = "Null where its flows differ."


class Evidence(BaseModel):
    """One detection, in words and figures."""

    detector: str
    kind: str = Field(default="", description="Which of the detector's signs, such as `sweep`.")
    subject: str = Field(default="", description="The device that it is about.")
    peer: str = Field(default="", description="The other device or domain, if there is one.")
    key: str = Field(default="", description="Tells apart the evidence of one subject and peer.")
    sent: bool = Field(default=False, description="An alert has told of it.")
    direction: Direction = "external"
    text: str = Field(description="What happened.")
    usual: str | None = Field(default=None, description="What the baseline had instead.")
    score: float
    first_seen: Time
    last_seen: Time
    proto: str | None = Field(default=None, description=_SHARED)
    src_ip: str | None = Field(default=None, description=_SHARED)
    dest_ip: str | None = Field(default=None, description=_SHARED)
    dest_port: int | None = Field(default=None, description=_SHARED)
    name: str | None = Field(default=None, description="The domain that its flows went to.")
    flows: int = 0
    bytes_toserver: int = 0
    bytes_toclient: int = 0


class Activity(BaseModel):
    """An incident's traffic in one stretch of time, which lasts until the next one's `time`."""

    time: Time
    flows: int
    bytes_toserver: int
    bytes_toclient: int


class Technique(BaseModel):
    """Of MITRE ATT&CK."""

    id: str
    name: str


class Incident(BaseModel):
    id: int
    first_seen: Time = Field(description="Packet time, as in EVE.")
    last_seen: Time
    severity: int = Field(description="From 1, the highest, to 3.")
    severity_score: float = Field(description="Its rank, which is compared with the threshold.")
    score: float = Field(description="The highest score of its evidence.")
    scores: dict[str, float] = Field(description="The highest score from each detector.")
    detectors: list[str] = Field(description="Those that found it. The first one leads.")
    signature: str
    signature_id: int
    summary: str
    direction: Direction
    origin: Origin
    host: str | None = Field(default=None, description="The address that the story is about.")
    hosts: list[str] = Field(default=[], description="All that took its part, up to 100.")
    proto: str | None = Field(description=_SHARED)
    src_ip: str | None = Field(description=_SHARED)
    dest_ip: str | None = Field(description=_SHARED)
    dest_port: int | None = Field(description=f"{_SHARED} Null too for a protocol without ports.")
    names: list[str] = Field(default=[], description="The domains that its flows went to.")
    peers: list[str] = Field(default=[], description="The hosts that a sweep tried, up to 1,024.")
    ports: list[tuple[int, int]] = Field(default=[], description="The ranges that a scan tried.")
    flows: int
    bytes_toserver: int = 0
    bytes_toclient: int = 0
    reasons: list[str]
    evidence: list[Evidence] = Field(default=[], description="The strongest first.")
    timeline: list[Activity] = []
    technique: Technique | None = None
    next_steps: list[str] = Field(default=[], description="What an analyst could check.")
    alerted: bool
    not_alerted: str | None = Field(default=None, description="Why it was not sent.")
    verdict: Verdict | None = None
    model: str
    examples: list[dict[str, Any]] = Field(description="Up to 8 flows, the most telling first.")

    @property
    def parts(self) -> Sequence[Evidence | Incident]:
        """Its evidence. An incident of format 1 has none, and stands for itself."""
        return self.evidence or (self,)
