"""The bodies of requests and replies, for validation and for OpenAPI."""

from __future__ import annotations

from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

Rate = Annotated[float, Field(gt=0, lt=1, strict=True)]
Cutoff = Annotated[float, Field(allow_inf_nan=False, strict=True)]


class Reason(BaseModel):
    packet: int = Field(description="Counted from 1.")
    field: str
    text: str


class Flow(BaseModel, extra="allow"):
    timestamp: str = Field(description="Of the first packet.")
    proto: str
    src_ip: str = Field(description="The side that opened the flow.")
    src_port: int | None = None
    dest_ip: str
    dest_port: int | None = None
    icmp_type: int | None = None
    icmp_code: int | None = None
    flow_id: int
    community_id: str
    window: int = Field(description="0 for a flow's head, then one more for each later look.")
    score: float = Field(
        description="About one normal flow in 10 to this power scores as high. Scores beyond those "
        "that training saw are extrapolated: they rank, but give no odds."
    )
    anomalous: bool | None = Field(description="Null with the starter weights.")
    scores: dict[str, float | None] = Field(description="Null for a detector that was skipped.")
    reasons: list[Reason]


class Summary(BaseModel, extra="allow"):
    """Totals for the capture, or for the stream so far."""

    packets: int
    flows: int
    windows: int = Field(description="Later looks at long flows. Each has a record too.")
    skipped: dict[str, int] = Field(description="Packets that joined no flow, by reason.")
    notes: list[str]
    anomalous: int | None = Field(description="Flows. Null with the starter weights.")
    model: str = Field(description="The model's ID.")


class Scored(BaseModel):
    flows: list[Flow]
    summary: Summary


class ThresholdsInUse(BaseModel):
    false_alarm_rate: float
    thresholds: dict[str, float] = Field(description="While any are set, the rate is not used.")


class ThresholdsChange(BaseModel, extra="forbid"):
    false_alarm_rate: Rate | None = None
    thresholds: dict[str, Cutoff] | None = Field(
        default=None, description='By "score" or a detector\'s name. Passing any one flags a flow.'
    )

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.false_alarm_rate is None and self.thresholds is None:
            raise ValueError("give false_alarm_rate or thresholds")
        return self
