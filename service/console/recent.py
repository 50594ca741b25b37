"""The scores of the flows that came lately, in bounded memory."""

from __future__ import annotations

from oddflow.service.findings import Findings


class RecentFlows:
    def add(self, findings: Findings) -> None:
        pass
