"""What the API takes and gives of incidents and suppressions."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from oddflow.incidents.incident import Incident, Time, Verdict

Port = Annotated[int, Field(ge=0, le=65535, strict=True)]
Text = Annotated[str, Field(max_length=500)]


class DeliveryReply(BaseModel):
    """One alert, to one output."""

    output: Literal["eve", "syslog", "webhook"]
    place: str = Field(description="A path, or a host and port.")
    occasion: str
    time: Time = Field(description="When the alert was made.")
    state: Literal["waiting", "sent", "lost"] = Field(description="Sent: the receiver took it.")
    error: str | None = Field(description="Why it waits, or was lost.")


class IncidentReply(Incident):
    suppressed_by: str | None = Field(description="A rule in effect, if rules cover all of it.")
    deliveries: list[DeliveryReply]


class Incidents(BaseModel):
    alerts: list[IncidentReply]
    total: int = Field(description="How many match, on all pages.")
    level: float = Field(description="The severity score at which the tap's incidents alert.")


class HostRisk(BaseModel):
    ip: str
    risk: float = Field(description="The highest severity score of its incidents.")
    severity: int
    incidents: int
    alerts: int
    last_seen: Time


class VerdictChange(BaseModel, extra="forbid"):
    verdict: Verdict | None


class NewSuppression(BaseModel, extra="forbid"):
    """A detection must match every field that is given. Give at least one of the first seven."""

    ip: Text | None = Field(default=None, description="An address or subnet, at either end.")
    src_ip: Text | None = Field(default=None, description="An address or subnet.")
    dest_ip: Text | None = Field(default=None, description="An address or subnet.")
    domain: Text | None = Field(default=None, description="That domain and all below it.")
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
    domain: str | None
    dest_port: int | str | None = Field(description="A port, or a range as text.")
    proto: str | None
    detector: str | None
    comment: str
    expires: str | None
    suppressed: int = Field(description="Detections that this rule has held back.")


class SuppressionList(BaseModel):
    suppressions: list[Suppression]
    suppressed: int = Field(description="By all rules, past and present.")
    file_error: str | None = Field(description="Why the last edit of the file is not in effect.")


class Preview(BaseModel):
    alerts: list[IncidentReply] = Field(
        description="The newest 20. `suppressed_by` is null where it would cover only a part."
    )
    total: int = Field(description="Incidents that it would cover, among the newest 1,000 near it.")
    duplicate_of: str | None = Field(description="The rule that already silences the same.")
