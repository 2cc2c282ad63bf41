"""Makes a click command of a function whose parameters are annotated with their flags.

typer does the same, but it takes over twice as long as click to start.
"""

from collections.abc import Callable, Iterable
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from inspect import Parameter, getdoc, signature
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import click
from click import Context

from llathe.frozen import Frozen

__all__ = ["Argument", "Context", "Option", "given_flags", "make_command"]


class Option:
    """A parameter's flags, by default its own name. A switch's opposite follows a slash."""

    def __init__(
        self,
        *spellings: str,
        help: str | None = None,
        min: int | None = None,
        max: int | None = None,
        metavar: str | None = None,
        envvar: list[str] | None = None,
        dir_okay: bool = True,
    ) -> None:
        self.spellings, self.help, self.min, self.max = spellings, help, min, max
        self.metavar, self.envvar, self.dir_okay = metavar, envvar, dir_okay


class Argument(Frozen):
    """A parameter that is given by its position."""

    metavar: str | None = None
    help: str = ""


def make_command(
    name: str, function: Callable[..., None], kind: type[click.Command]
) -> click.Command:
    """A parameter whose type is a dataclass stands for that class's fields, as a group of flags.

    One whose type is `Context` gets click's, which knows the flags that were given.
    """
    own = signature(function).parameters.values()
    classes: dict[str, Any] = {x.name: x.annotation for x in own if is_dataclass(x.annotation)}
    groups = {key: _parameters(group) for key, group in classes.items()}
    flat = {y.name: y for x in own for y in groups.get(x.name, {x.name: x}).values()}

    def call(**given: Any) -> None:
        def value(parameter: Parameter) -> Any:
            if group := groups.get(parameter.name):
                return parameter.annotation(**{key: value(x) for key, x in group.items()})
            if _is_context(parameter):
                return click.get_current_context()
            found = given[parameter.name]
            return (list(found) or None) if isinstance(found, tuple) else found

        function(**{parameter.name: value(parameter) for parameter in own})

    declared = [x for x in flat.values() if not _is_context(x)]
    return kind(
        name,
        {"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 100},
        call,
        [_click_parameter(parameter) for parameter in declared],
        "\n\n".join([getdoc(function) or "", *_argument_help(declared)]),
    )


def given_flags(invocation: Context, values: dict[str, Any]) -> dict[str, Any]:
    """Those of `values` that the user gave, by a flag or a variable."""
    sources = {name: invocation.get_parameter_source(name) for name in values}
    return {name: values[name] for name, x in sources.items() if x and x.name != "DEFAULT"}


def _parameters(group: Any) -> dict[str, Parameter]:
    return {
        x.name: Parameter(
            x.name,
            Parameter.KEYWORD_ONLY,
            default=Parameter.empty if x.default is MISSING else x.default,
            annotation=x.type,
        )
        for x in fields(group)
    }


def _is_context(parameter: Parameter) -> bool:
    return getattr(parameter.annotation, "__name__", "") == "Context"


def _declaration(parameter: Parameter) -> tuple[Any, Option | Argument]:
    """The parameter's type, without `| None`, and how it is given."""
    kind, how = parameter.annotation, Option()
    if get_origin(kind) is Annotated:
        kind, how = get_args(kind)
    if get_origin(kind) in (Union, UnionType):
        (kind,) = (member for member in get_args(kind) if member is not NoneType)
    return kind, how


def _click_parameter(parameter: Parameter) -> click.Parameter:
    kind, how = _declaration(parameter)
    if many := get_origin(kind) is list:
        (kind,) = get_args(kind)
    required = parameter.default is parameter.empty
    settings: dict[str, Any] = {"required": required, "metavar": how.metavar}
    settings |= {} if required else {"default": parameter.default}
    if isinstance(how, Argument):
        return click.Argument(
            [parameter.name], type=_type(kind, Option()), nargs=-1 if many else 1, **settings
        )
    word = parameter.name.replace("_", "-")
    spellings = how.spellings or [f"--{word}/--no-{word}" if kind is bool else f"--{word}"]
    settings |= {"is_flag": True} if kind is bool else {"type": _type(kind, how)}
    settings |= {"multiple": many, "help": how.help, "envvar": how.envvar}
    return click.Option([*spellings, parameter.name], show_envvar=bool(how.envvar), **settings)


def _type(kind: Any, how: Option) -> Any:
    if how.min is not None or how.max is not None:
        return (
            click.IntRange(how.min, how.max) if kind is int else click.FloatRange(how.min, how.max)
        )
    if kind is Path:
        return click.Path(path_type=Path, readable=False, dir_okay=how.dir_okay)
    return click.Choice(kind, case_sensitive=False) if issubclass(kind, Enum) else kind


def _argument_help(parameters: Iterable[Parameter]) -> Iterable[str]:
    for parameter in parameters:
        if isinstance(how := _declaration(parameter)[1], Argument) and how.help:
            yield f"{(how.metavar or parameter.name.upper()).strip('[].')}: {how.help}"
