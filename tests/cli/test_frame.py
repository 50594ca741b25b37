"""Variables, the settings file and errors, on commands that only report what they were given."""

import subprocess
import sys
from pathlib import Path
from typing import Annotated

import pytest
import typer

from oddflow.cli import COMMANDS, frame
from oddflow.cli.options import FalseAlarmRateOption, JsonOption, ModelOption, TzspPortsOption
from oddflow.errors import CaptureError
from oddflow.settings import variable_name
from tests.service.processes import ODDFLOW, environment

CLEAN = 'false_alarm_rate = 0.01\njson = true\ntzsp_port = [1, 2]\nmodel = "m"\nport = 9\n'
VALUES = (0.01, True, [1, 2], Path("m"))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Returns the values that the command got, or what it printed on failing."""
    got = []

    def show(
        rate: FalseAlarmRateOption = None,
        as_json: JsonOption = False,
        ports: TzspPortsOption = None,
        folder: ModelOption = None,
    ):
        got.append((rate, as_json, ports, folder))

    def other(port: int = 0, read: Annotated[Path | None, typer.Option()] = None):
        if read:
            read.read_bytes()
        raise CaptureError("bad\x1b[2J\nname")

    def run(*args, settings=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        if settings is not None:
            path = tmp_path / "oddflow.toml"
            path.write_bytes(settings.encode() if isinstance(settings, str) else settings)
            args += ("--config", str(path))
        with pytest.raises(SystemExit) as ended:
            frame.run([show, other], list(args))
        return capsys.readouterr().err if ended.value.code else got.pop()

    return run


@pytest.mark.parametrize(
    "settings",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n\t").rstrip(),
        CLEAN.replace("false_alarm_rate", "False-Alarm-Rate"),
        CLEAN.replace("0.01", '" 1e-2 "').replace("true", '"True"'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(run, settings):
    assert run("show", settings=settings) == VALUES


def test_typed_beats_a_variable_which_beats_the_file(run):
    variables = {"ODDFLOW_FALSE_ALARM_RATE": "0.2", "ODDFLOW_JSON": "0", "ODDFLOW_TZSP_PORT": "3 4"}
    assert run("show", settings=CLEAN, **variables) == (0.2, False, [3, 4], Path("m"))
    assert run("show", "--false-alarm-rate", "0.3", settings=CLEAN)[0] == 0.3


def test_one_value_for_a_list_and_a_home_folder(run):
    got = run("show", settings='tzsp_port = 7\nmodel = "~/m"')
    assert got[2:] == ([7], Path.home() / "m")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("modle = 'm'", "unknown key 'modle'; did you mean model?"),
        ("json = true\nmodel = m", "line 2"),
        ("[show]\njson = true", "top level"),
        ("tzsp_port = 1\ntzsp-port = 2", "set twice"),
        ("model = ['a', 'b']", "one value"),
        ("false_alarm_rate = 2", "setting false_alarm_rate"),
        ("false_alarm_rate = nan", "setting false_alarm_rate"),
        ("tzsp_port = 1.5", "setting tzsp_port"),
        ("tzsp_port = true", "setting tzsp_port"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(run, settings, message):
    (line,) = run("show", settings=settings).splitlines()
    assert message in line


def test_a_bad_variable_is_named(run):
    assert "ODDFLOW_TZSP_PORT" in run("show", ODDFLOW_TZSP_PORT="many")


def test_errors_are_one_line_of_plain_text(run, tmp_path):
    assert run("other") == "oddflow: bad\\x1b[2J\\nname\n"
    missing = tmp_path / "missing"
    assert run("other", "--read", str(missing)) == (
        f"oddflow: {missing}: No such file or directory\n"
    )


def test_every_option_of_every_command_has_a_variable():
    for command in frame.build(COMMANDS).commands.values():
        options = frame.options_of(command)
        assert "config" in options
        assert all(option.envvar == variable_name(key) for key, option in options.items())


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *ODDFLOW[1:], "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "numba", "torch", "fastapi", "httpx", "pydantic", "redis"}


def test_help_shows_no_secret(tmp_path):
    settings = tmp_path / "oddflow.toml"
    settings.write_text('token = "s3cret"\nredis = "redis://:s3cret@localhost"')
    shown = subprocess.check_output(
        [*ODDFLOW, "serve", "--config", settings, "--help"], env=environment(), text=True
    )
    assert "--token" in shown and "s3cret" not in shown
