"""Old."""

from typing import Any


def source_for(options: Any, pipes: Any, state: Any, *_: Any) -> Any:
    return options, pipes, state
