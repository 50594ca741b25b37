"""Keeps numba's compiled code from run to run, and never runs any that is out of date.

Numba's cache looks only at the file that a function is in. It notices neither an edit to a callee
or a constant in another file, nor NUMBA_BOUNDSCHECK. But it does go by the function's name, so the
name gets a digest of the function's module and of all that this imports from its own project.
"""

import logging
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import config, njit
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])

# Parsing the modules in full would slow every start.
_IMPORT = re.compile(r"^from ([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


def cached(**options: Any) -> Callable[[Function], Function]:
    """Like `njit(cache=True, nogil=True, **options)`."""

    def decorate(function: Function) -> Function:
        digest = _digest(function.__module__)
        function.__qualname__ += f"_{digest}{'_checked' if config.BOUNDSCHECK else ''}"
        compiled = njit(nogil=True, **options)(function)
        try:
            compiled.enable_caching()
        except RuntimeError:  # none of the folders that numba tries can be written to
            _warn_once()
        else:
            _remove_outdated(compiled.stats.cache_path, function.__module__)
        return cast(Function, compiled)

    return decorate


@cache
def _read(module: str) -> tuple[int, set[str]]:
    """A checksum of a module's source, and the project's modules that it imports at its top."""
    source = Path(str(sys.modules[module].__file__)).read_text(encoding="utf-8")
    imported: set[str] = set()
    for parent, names in _IMPORT.findall(source):
        if parent.partition(".")[0] == module.partition(".")[0]:
            imported |= {parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names))}
    return zlib.crc32(source.encode()), {name for name in imported if name in sys.modules}


@cache
def _digest(module: str) -> str:
    reached = [module]
    for name in reached:
        reached += sorted(_read(name)[1].difference(reached))
    return f"{zlib.crc32(str([_read(name)[0] for name in reached]).encode()):08x}"


@cache
def _remove_outdated(folder: str, module: str) -> None:
    for path in Path(folder).glob(f"{module.rpartition('.')[2]}.*.nb[ic]"):
        if _digest(module) not in path.name:
            with suppress(OSError):  # another process may be at it too
                path.unlink()


class _Announcer(event.Listener):  # type: ignore[misc]
    """Numba calls this when it finds no compiled code for a function."""

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func.__module__.startswith("oddflow."):
            _announce_once()

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


@cache
def _announce_once() -> None:
    """A person at a terminal is told, and so is a service's log. A script is not."""
    level = logging.WARNING if sys.stderr and sys.stderr.isatty() else logging.INFO
    logging.getLogger(__name__).log(level, "Compiling for this CPU, once. It can take a minute.")


@cache
def _warn_once() -> None:
    logging.getLogger(__name__).warning(
        "Every start will be slow, since compiled code cannot be kept."
        " Set NUMBA_CACHE_DIR to a folder that this user can write to."
    )
