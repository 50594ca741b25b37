"""What every command gets: ODDFLOW_* variables, the settings file, and errors in one line."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from oddflow.cli.terminal import note
from oddflow.errors import OddflowError
from oddflow.settings import SettingsError, read_settings, setting_key, variable_name

Command = Callable[..., None]

# In a list of values, such a comma parts two of them. Any other may belong to a URL.
_LIST_COMMA = re.compile(r",(?=\s|\w+://)")

HELP = """Learn what a network's normal traffic looks like, and find the flows that are odd.

Every option is also an ODDFLOW_* variable and a key in the --config file. ODDFLOW_*_FILE names a
file that holds the value, such as a secret."""


def run(commands: Iterable[Command], args: list[str] | None = None) -> None:
    """Run one command and exit. Typer itself keeps Ctrl-C and a closed pipe quiet."""
    try:
        build(commands)(args, prog_name="oddflow")
    except OddflowError as error:
        _fail(str(error))
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        _fail(f"{subject}{error.strerror or error}")


def build(commands: Iterable[Command]) -> TyperGroup:
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
    app.callback(help=HELP)(_settings_option)
    for command in commands:
        app.command(cls=_Command)(_with_groups(command))
    group = typer.main.get_group(app)
    group.context_settings = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
    # `--config` is declared once, on the group, and moved to each command.
    shared, group.params = group.params, []
    for subcommand in group.commands.values():
        subcommand.params += shared
        for key, option in options_of(subcommand).items():
            option.envvar = variable_name(key)
            option.show_envvar = False
            option.resolve_envvar_value = partial(_variable, option)  # type: ignore[method-assign]
    return group


def _variable(option: TyperOption, _: object) -> str | None:
    value = _variable_text(option)
    if option.multiple and not option.type_descriptor.is_path:
        value = _LIST_COMMA.sub(" ", value)
    return value or None


def _variable_text(option: TyperOption) -> str:
    """ODDFLOW_X, or what the file ODDFLOW_X_FILE holds. No message here may quote either."""
    name = str(option.envvar)
    # A file of variables that was saved on Windows leaves a carriage return on each.
    value, path = (os.environ.get(each, "").strip() for each in (name, f"{name}_FILE"))
    if not path:
        return value
    if option.type_descriptor.is_path:
        raise SettingsError(f"{name}_FILE is not a setting: give the path in {name}")
    if value:
        raise SettingsError(f"set {name} or {name}_FILE, not both")
    try:
        value = Path(path).read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError:
        raise SettingsError(f"{name}_FILE: {path} is not UTF-8 text; save it as UTF-8") from None
    if not value:  # or a secret that failed to arrive would mean no secret
        raise SettingsError(f"{name}_FILE: {path} is empty")
    return value


def _with_groups(command: Command) -> Command:
    """A parameter whose type is a dataclass stands for that class's fields, each an option."""
    groups: dict[str, type] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[name] = group
            flat += inspect.signature(group).parameters.values()
        else:
            flat.append(parameter)

    @wraps(command)
    def gather(**values: Any) -> None:
        for name, group in groups.items():
            fields = inspect.signature(group).parameters
            values[name] = group(**{field: values.pop(field) for field in fields})
        command(**values)

    named = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]
    gather.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return gather


def options_of(command: Any) -> dict[str, TyperOption]:
    """A command's options, by their key in the settings file."""
    return {
        setting_key(max(param.opts, key=len)): param
        for param in command.params
        if isinstance(param, TyperOption)
    }


class _Command(TyperCommand):
    """Says where a bad value came from, when it was not typed."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            if isinstance(error.param, TyperOption) and (place := _origin(ctx, error.param)):
                raise SettingsError(f"{place}: {error.param.opts[0]}: {error.message}") from None
            raise

    def invoke(self, ctx: Any) -> Any:
        """A command's own checks start their messages with the option's name."""
        try:
            return super().invoke(ctx)
        except SettingsError as error:
            subject = re.split("[ :]", str(error))[0]
            for option in options_of(self).values():
                if subject in option.opts and (place := _origin(ctx, option)):
                    raise SettingsError(f"{place}: {error}") from None
            raise


def _origin(context: Any, option: TyperOption) -> str | None:
    """The variable, or the line of the settings file, that gave an option its value."""
    line = context.meta.get(f"place of {option.name}")
    places = {"ENVIRONMENT": str(option.envvar), "DEFAULT_MAP": line}
    return places.get(context.get_parameter_source(option.name).name)


def _apply_settings(context: typer.Context, path: Path | None) -> None:
    """Make the file's values the defaults, which variables and typed options override."""
    if path is None:
        return
    group = context.find_root().command
    assert isinstance(group, TyperGroup)
    known = {key for command in group.commands.values() for key in options_of(command)}
    settings = read_settings(path, known - {"config"})
    context.default_map = {}
    for key, option in options_of(context.command).items():
        if key not in settings:
            continue
        value, place = settings[key]
        context.meta[f"place of {option.name}"] = place
        if isinstance(value, list) and not option.multiple:
            raise SettingsError(f"{place}: {key} takes one value, not a list")
        values = value if isinstance(value, list) else [value]
        if option.type_descriptor.is_path:
            if "" in values:  # which would mean the working folder
                raise SettingsError(f"{place}: {key} is empty; give a path, or remove the key")
            # No shell has read these.
            values = [os.path.expanduser(item) for item in values]  # noqa: PTH111
        context.default_map[option.name] = values if option.multiple else values[0]


def _settings_option(
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A TOML file of settings.",
            callback=_apply_settings,
            is_eager=True,
            expose_value=False,
        ),
    ] = None,
) -> None:
    """Exists for its signature."""


def _fail(message: str) -> None:
    note(f"oddflow: {message}")
    sys.exit(1)
