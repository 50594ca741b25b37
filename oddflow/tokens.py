"""How a client finds the token that its own user's gateway has made.

The gateway leaves a link to the token under its port's number. So the client need not know the
state folder, and a token is never sent to a port that it was not made for.
"""

from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")


def link_token(port: int, token_file: Path) -> None:
    unlink_token(port)
    with suppress(OSError):  # a service's user may have no home
        _link(port).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _link(port).symlink_to(token_file.resolve())


def unlink_token(port: int) -> None:
    with suppress(OSError):
        _link(port).unlink()


def find_token(host: str, port: int) -> str | None:
    with suppress(OSError):
        if host in LOCAL_HOSTS:
            return _link(port).read_text("utf-8-sig", "replace")
    return None


def _link(port: int) -> Path:
    return user_cache_path("oddflow") / "tokens" / str(port)
