"""`oddflow secrets`, and options that come from a file."""

import stat
from pathlib import Path
from typing import Annotated

import pytest
import typer

from oddflow.cli import COMMANDS, deploy, frame


@pytest.fixture
def run(monkeypatch, capsys):
    """Returns the values that `show` got, or what a command printed."""
    got = []

    def show(
        token: str | None = None,
        webhook: Annotated[list[str] | None, typer.Option()] = None,
        eve: Path | None = None,
    ):
        got.append((token, webhook))

    def run(*args, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(SystemExit):
            frame.run([show, deploy.secrets], list(map(str, args)))
        return got.pop() if got else capsys.readouterr().err

    return run


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_secrets_are_private_and_never_the_same(run, tmp_path):
    said = run("secrets", tmp_path / "a") + run("secrets", tmp_path / "b")
    values = [contents(tmp_path / folder)[name] for folder in "ab" for name in deploy.RANDOM]
    assert len(set(values)) == 6
    assert all(len(value) >= 32 and value not in said for value in values)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "a").iterdir()}
    assert modes == dict.fromkeys(deploy.NAMES, 0o400)


def test_a_second_run_makes_only_what_is_missing(run, tmp_path):
    run("secrets", tmp_path)
    before = contents(tmp_path)
    (tmp_path / "token").unlink()
    run("secrets", tmp_path, "--redis-at", "rediss://elsewhere:1")
    after = contents(tmp_path)
    assert {name for name in before if before[name] != after[name]} == {"token", "redis_url"}
    assert after["redis_url"] == f"rediss://:{before['redis_password']}@elsewhere:1"


@pytest.mark.parametrize(
    "option", ["--owner=tokn=1:1", "--owner=token=1", "--redis-at=x", "--redis-at=redis://:a@b"]
)
def test_a_bad_option_writes_nothing(run, tmp_path, option):
    assert option.partition("=")[0] in run("secrets", tmp_path, option)
    assert not contents(tmp_path)


def test_a_password_that_would_need_quoting_is_refused(run, tmp_path):
    (tmp_path / "redis_password").write_text("two words")
    assert "must be letters" in run("secrets", tmp_path)


@pytest.mark.parametrize("text", ["a\nb", "\ufeffa\r\nb\r\n", " a \n\n b \n"])
def test_a_file_gives_an_option_however_it_was_saved(run, tmp_path, text):
    (tmp_path / "hooks").write_bytes(text.encode())
    (tmp_path / "token").write_bytes(text.replace("b", "").encode())
    files = {"ODDFLOW_TOKEN_FILE": tmp_path / "token", "ODDFLOW_WEBHOOK_FILE": tmp_path / "hooks"}
    assert run("show", **files) == ("a", ["a", "b"])
    assert run("show", "--token", "typed")[0] == "typed"


@pytest.mark.parametrize(
    ("content", "variables", "message"),
    [
        (b"\n", {}, "is empty"),
        (None, {}, "No such file"),
        ("s3cret".encode("utf-16"), {}, "UTF-8"),
        (b"s3cret", {"ODDFLOW_TOKEN": "s3cret"}, "not both"),
        (b"s3cret", {"ODDFLOW_EVE_FILE": "eve.json"}, "give the path in ODDFLOW_EVE"),
    ],
)
def test_a_bad_file_is_named_and_not_quoted(run, tmp_path, content, variables, message):
    if content:
        (tmp_path / "token").write_bytes(content)
    (line,) = run("show", ODDFLOW_TOKEN_FILE=tmp_path / "token", **variables).splitlines()
    assert message in line and "s3cret" not in line


def test_no_variable_is_another_ones_file():
    commands = frame.build(COMMANDS).commands.values()
    keys = {key for command in commands for key in frame.options_of(command)}
    assert not keys & {f"{key}_file" for key in keys}
