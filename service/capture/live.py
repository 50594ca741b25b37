"""Old."""

from typing import Any

from oddflow.service.capture.tap import open_tap


def Tap(bus: Any, metrics: Any, source: Any, own: Any, traffic: Any, _: Any, patience: Any) -> Any:
    return open_tap(bus, metrics, own, source[0], source[1], source[2], traffic, patience)
