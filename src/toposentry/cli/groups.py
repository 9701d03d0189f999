"""Groups of options that are declared once, as dataclasses, and that several commands can take."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Parameter, signature
from typing import Any


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each dataclass parameter of `command` as one option per field.

    The command receives an instance that holds the parsed values. If the parameter has a default instance,
    the options take their defaults from it, so each command can give a shared group its own defaults.
    """
    parameters, groups = list[Parameter](), dict[str, Any]()
    for name, parameter in signature(command).parameters.items():
        if not is_dataclass(parameter.annotation):
            parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))
            continue
        group = groups[name] = parameter.annotation
        for field in fields(group):
            default = getattr(parameter.default, field.name, field.default)
            option = Parameter(field.name, Parameter.KEYWORD_ONLY, default=default, annotation=field.type)
            parameters.append(option)

    @wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    vars(run)["__signature__"] = signature(command).replace(parameters=parameters)
    return run


def given(group: object) -> dict[str, Any]:
    """Return the options of a group that have a value, by name."""
    return {name: value for name, value in vars(group).items() if value is not None}
