"""The options that the dataclasses of `args` define: their names, their types and their help, through jsonargparse."""

import dataclasses
import difflib
import functools
import typing
from typing import Any

import jsonargparse

from args import PretrainArgs
from optimist.cli.settings import Setting

GROUPS: dict[str, Any] = {
    name: kind for name, kind in typing.get_type_hints(PretrainArgs).items() if dataclasses.is_dataclass(kind)
}
OPTIONS: dict[str, Any] = {
    **{name: kind for name, kind in typing.get_type_hints(PretrainArgs).items() if name not in GROUPS},
    **{f"{group}.{name}": kind for group in GROUPS for name, kind in typing.get_type_hints(GROUPS[group]).items()},
}
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    dict: "a mapping",
    list: "a list such as [1, 2]",
}


@functools.cache
def parser(with_help: bool = False) -> jsonargparse.ArgumentParser:
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=with_help)
    result = jsonargparse.ArgumentParser(exit_on_error=False, usage="%(prog)s [--config FILE] [--OPTION VALUE ...]")
    if with_help:
        result.add_argument(
            "--config",
            metavar="FILE",
            help="A YAML file or a preset's name. It may repeat: later files win, then flags.",
        )
        result.add_argument("--print_config", action="store_true", help="Prints the resulting arguments and exits.")
    result.add_class_arguments(PretrainArgs)
    return result


def default_of(option: str) -> Any:
    return functools.reduce(getattr, option.split("."), PretrainArgs())


def takes_true(option: str) -> bool:
    return bool in _choices(OPTIONS.get(option))


def option_of(setting: Setting) -> str:
    """The option that a setting belongs to. Its path may go on, into a mapping."""
    option = ".".join(setting.path[: 2 if setting.path[0] in GROUPS else 1])
    if option in OPTIONS and (option == setting.key or dict in _choices(OPTIONS[option])):
        return option
    if setting.key in GROUPS:
        raise setting.error(f"{setting.key} is a group. Set its fields, as in --{_nearest(setting.key + '.')}.")
    name = f"--{setting.key}" if setting.is_flag else setting.key
    advice = f"Did you mean {near}?" if (near := _nearest(setting.key)) else "--help lists the options."
    raise setting.error(f"{name} is not an option. {advice}")


def typed_value(setting: Setting) -> Any:
    """The setting's value in its option's type."""
    option, value = option_of(setting), setting.value
    if option != setting.key:
        return setting.text if option == "data.val_path" and value is not None else value
    choices = _choices(OPTIONS[option])
    kinds = {typing.get_origin(choice) or choice for choice in choices}
    if str in kinds and setting.text is not None and type(value) not in kinds - {str}:
        return setting.text
    if setting.text is not None and setting.text in choices:
        return setting.text
    if type(value) in choices:
        return value
    if not isinstance(value, bool | None):
        try:
            return parser().parse_object({option: value}, defaults=False)[option]
        except (jsonargparse.ArgumentError, TypeError):
            pass
    names = [_TYPE_NAMES.get(typing.get_origin(choice) or choice, choice) for choice in choices]
    expected = " or ".join(str(name) for name in names if name is not type(None))
    raise setting.error(f"{option} is {'null' if value is None else repr(value)}, but must be {expected}.")


def build(values: dict[str, Any]) -> PretrainArgs:
    """The arguments, from the value of each option that is set."""
    groups: dict[str, dict[str, Any]] = {group: {} for group in ("", *GROUPS)}
    for option, value in values.items():
        group, _, name = option.rpartition(".")
        groups[group][name] = value
    return PretrainArgs(**groups.pop(""), **{group: GROUPS[group](**fields) for group, fields in groups.items()})


def _choices(annotation: Any) -> list[Any]:
    """The types and literal values of which an annotation is the union."""
    if typing.get_origin(annotation) in (None, list):
        return [annotation]
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def _nearest(key: str) -> str | None:
    name = key.rpartition(".")[2]
    begun = [option for option in OPTIONS if option.startswith(key) or option.rpartition(".")[2] == name]
    return next(iter(begun or difflib.get_close_matches(key, OPTIONS, n=1)), None)
