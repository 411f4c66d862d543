"""The names, types and help texts of a recipe's options, read from the dataclasses in `args` with jsonargparse."""

import argparse
import ast
import dataclasses
import difflib
import functools
import inspect
import itertools
import typing
from typing import Any, Literal

import jsonargparse

import args
from args import FinetuneArgs, PretrainArgs
from optimist.config.sources import Setting

_MAIN_OPTIONS = (
    *("out_dir", "resume", "train.max_steps", "train.epochs", "train.global_batch_size", "train.max_seq_length"),
    *("optim.name", "optim.learning_rate", "devices"),
)
MAIN_OPTIONS = {
    "pretrain": ("data.path", "size", "model_name", "tokenizer_dir", *_MAIN_OPTIONS),
    "finetune": ("checkpoint_dir", "data.path", "lora.r", "quantize", "objective.name", *_MAIN_OPTIONS),
}
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    dict: "a mapping",
    list: "a list such as [1, 2]",
}


class Schema:
    def __init__(self, recipe: str, kind: Any) -> None:
        self.recipe = recipe
        self.kind = kind
        fields = _fields(kind)
        self.groups: dict[str, Any] = {name: group for name, group in fields.items() if dataclasses.is_dataclass(group)}
        self.options = {name: annotation for name, annotation in fields.items() if name not in self.groups}
        for group, members in self.groups.items():
            self.options |= {f"{group}.{name}": annotation for name, annotation in _fields(members).items()}

    def parser(self, help_for: Literal["main", "all"] | None = None) -> jsonargparse.ArgumentParser:
        return _parser(self.kind, help_for)

    def default(self, option: str) -> Any:
        return functools.reduce(getattr, option.split("."), self.kind())

    def accepts_bool(self, option: str) -> bool:
        return bool in _choices(self.options.get(option))

    def find_option(self, setting: Setting) -> str:
        """The option that a setting belongs to. If the option is a mapping, the setting may name one of its keys."""
        option = ".".join(setting.path[: 2 if setting.path[0] in self.groups else 1])
        if option in self.options and (option == setting.key or dict in _choices(self.options[option])):
            return option
        if setting.key in self.groups:
            example = self._nearest(setting.key + ".")
            raise setting.error(f"{setting.key} is a group. Set its fields, as in --{example}.")
        name = f"--{setting.key}" if setting.is_flag else setting.key
        near = self._nearest(setting.key)
        advice = f"Did you mean {near}?" if near else "--help_all lists the options."
        other = next((schema for schema in (PRETRAIN, FINETUNE) if setting.key in schema.options), None)
        if other:
            advice = f"It belongs to `optimist {other.recipe}`."
            if near and "checkpoint_dir" in setting.key:
                advice += f" Here it is {near}."
        raise setting.error(f"{name} is not an option. {advice}")

    def takes_only_text(self, option: str) -> bool:
        return set(_choices(self.options.get(option))) - {type(None)} == {str}

    def convert(self, setting: Setting) -> Any:
        """Converts a setting's value to its option's type, or raises a `UsageError`."""
        option = self.find_option(setting)
        value = setting.value
        if option != setting.key:
            takes_text = option in ("data.val_path", "data.columns")
            return setting.text if takes_text and value is not None and setting.text is not None else value
        choices = _choices(self.options[option])
        types = {typing.get_origin(choice) or choice for choice in choices}
        if str in types and setting.text is not None and type(value) not in types - {str}:
            return setting.text
        if setting.text is not None and setting.text in choices:
            return setting.text
        if type(value) in choices:
            return value
        if type(value) is float and value.is_integer() and int in choices:
            return int(value)  # 3e9
        if not isinstance(value, bool | None):
            try:
                return self.parser().parse_object({option: value}, defaults=False)[option]
            except (jsonargparse.ArgumentError, TypeError):
                pass
        names = [_TYPE_NAMES.get(typing.get_origin(choice) or choice, choice) for choice in choices]
        expected = " or ".join(str(name) for name in names if name is not type(None))
        raise setting.error(f"{option} is {'null' if value is None else repr(value)}, but must be {expected}.")

    def build(self, values: dict[str, Any]) -> Any:
        """Builds the recipe's arguments from the options that are set."""
        groups: dict[str, dict[str, Any]] = {group: {} for group in ("", *self.groups)}
        for option, value in values.items():
            group, _, name = option.rpartition(".")
            groups[group][name] = value
        return self.kind(**groups.pop(""), **{group: self.groups[group](**fields) for group, fields in groups.items()})

    def _nearest(self, key: str) -> str | None:
        name = key.rpartition(".")[2]
        matches = [option for option in self.options if option.startswith(key) or option.rpartition(".")[2] == name]
        return next(iter(matches or difflib.get_close_matches(key, self.options, n=1)), None)


@functools.cache
def _parser(kind: type, help_for: str | None) -> jsonargparse.ArgumentParser:
    parser = jsonargparse.ArgumentParser(exit_on_error=False, usage="%(prog)s [--config FILE] [--OPTION VALUE ...]")
    if help_for:
        about_config = "A YAML file or a preset's name. Later files override earlier ones, and flags override files."
        parser.add_argument("--config", metavar="FILE", help=about_config)
        parser.add_argument(
            "--print_config", action="store_true", help="Prints the config, with derived values, and exits."
        )
        parser.add_argument("--help_all", action="store_true", help="Lists all options, and exits.")
    if help_for == "main":
        descriptions = _descriptions(kind)
        name = "finetune" if kind is FinetuneArgs else "pretrain"
        group = parser.add_argument_group("the options that most runs need (--help_all lists all)")
        for option in MAIN_OPTIONS[name]:
            group.add_argument(f"--{option}", metavar="VALUE", help=descriptions[option], default=argparse.SUPPRESS)
        return parser
    parser.add_class_arguments(kind)
    if help_for:
        descriptions = _descriptions(kind)
        for action in parser._actions:
            is_group = dataclasses.is_dataclass(_fields(kind).get(action.dest))  # hides --train FILE
            action.help = argparse.SUPPRESS if is_group else descriptions.get(action.dest) or action.help
    return parser


def _descriptions(kind: type, prefix: str = "") -> dict[str, str]:
    """The docstring under each option. jsonargparse misses inherited ones, and parses args.py anew for each class."""
    found = {}
    for base in reversed(kind.__mro__):
        for field, below in itertools.pairwise(_class_bodies().get(base.__name__, ())):
            match field, below:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[prefix + name] = text
    for name, group in _fields(kind).items():
        if isinstance(group, type) and dataclasses.is_dataclass(group):
            found |= _descriptions(group, f"{name}.")
    return found


@functools.cache
def _class_bodies() -> dict[str, list[ast.stmt]]:
    module = ast.parse(inspect.getsource(args))
    return {node.name: node.body for node in module.body if isinstance(node, ast.ClassDef)}


def _fields(kind: Any) -> dict[str, Any]:
    annotations = typing.get_type_hints(kind)
    return {field.name: annotations[field.name] for field in dataclasses.fields(kind)}


def _choices(annotation: Any) -> list[Any]:
    """Flattens a union into its types and literal values."""
    if typing.get_origin(annotation) in (None, list):
        return [annotation]
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


PRETRAIN = Schema("pretrain", PretrainArgs)
FINETUNE = Schema("finetune", FinetuneArgs)
