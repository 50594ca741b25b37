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
from oddflow.service.monitor.options import AlertOptions
from oddflow.service.monitor.outputs.options import OutputOptions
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

    def send(outputs: OutputOptions, alerting: AlertOptions):
        got.append(
            {"webhook": outputs.webhook, "syslog": outputs.syslog, "home_net": alerting.home_net}
        )

    def run(*args, settings=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        if settings is not None:
            path = tmp_path / "oddflow.toml"
            path.write_bytes(settings.encode() if isinstance(settings, str) else settings)
            args += ("--config", str(path))
        with pytest.raises(SystemExit) as ended:
            frame.run([show, other, send], list(args))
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
        ("modle = 'm'", "line 1: unknown key 'modle'; did you mean model?"),
        ("json = true\nmodel = m", "line 2"),
        ("json = true\nmodel =", "line 2"),
        ("\n[show]\njson = true", "line 2: [show] is a section"),
        ("tzsp_port = 1\r\n# tzsp-port = 2\r\n 'tzsp-port' = 2", "line 3: tzsp_port is set twice"),
        ("json = true\njson = true", "set twice (at line 2"),
        ("model = ['a', 'b']", "line 1: model takes one value"),
        ("\ufeffjson = true\nFalse-Alarm-Rate = 2", "line 2: --false-alarm-rate"),
        ("model = ' '", "line 1: model is empty"),
        ("false_alarm_rate = nan", "line 1: --false-alarm-rate"),
        ("tzsp_port = 1.5", "line 1: --tzsp-port"),
        ("tzsp_port = true", "line 1: --tzsp-port"),
        (CLEAN.encode("utf-16"), "line 1: not UTF-8"),
        ("json = true\n# caf\xe9".encode("cp1252"), "line 2: not UTF-8"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(run, settings, message):
    (line,) = run("show", settings=settings).splitlines()
    assert message in line


def test_a_bad_variable_is_named(run):
    assert "ODDFLOW_TZSP_PORT" in run("show", ODDFLOW_TZSP_PORT="many")


@pytest.mark.parametrize("blank", ["", " \r"])
def test_a_blank_variable_is_unset(run, blank):
    keys = "false_alarm_rate", "json", "tzsp_port", "model", "model_file"
    assert run("show", settings=CLEAN, **dict.fromkeys(map(variable_name, keys), blank)) == VALUES


def test_variables_from_a_file_that_was_saved_on_windows(run):
    variables = {"ODDFLOW_JSON": "1\r", "ODDFLOW_TZSP_PORT": "1, 2\r", "ODDFLOW_MODEL": "m\r"}
    assert run("show", **variables)[1:] == VALUES[1:]


HOOKS = ["https://a.test/?to=x,y", "https://b.test/"]


@pytest.mark.parametrize("separator", [None, " ", "\n", ",", ", "])
def test_repeatable_options_of_a_group(run, separator):
    lists = {"webhook": HOOKS, "syslog": ["udp://a", "tcp://b"], "home_net": ["10.0.0.0/8"]}
    if separator:
        given = {variable_name(key): separator.join(items) for key, items in lists.items()}
    else:
        given = {"settings": "\n".join(f"{key} = {items}" for key, items in lists.items())}
    assert run("send", **given) == lists


def test_a_value_that_a_command_refuses_is_traced_to_its_place(run):
    assert "line 2: --webhook must" in run("send", settings="json = true\nwebhook = 'ftp://a'")
    assert run("send", "--webhook", "ftp://a").startswith("oddflow: --webhook must")
    assert "ODDFLOW_HOME_NET: --home-net: '10.0.0/8' is" in run("send", ODDFLOW_HOME_NET="10.0.0/8")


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
