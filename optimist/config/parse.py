"""From a command line, or a Python caller's overrides, to a run's arguments."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from args import ExampleArgs, OptimArgs, UsageError
from optimist.config import translate
from optimist.config.defaults import FINETUNING, with_fixed_defaults
from optimist.config.resolve import merge, resolve
from optimist.config.schema import FINETUNE, PRETRAIN, Schema
from optimist.config.sources import COMMAND_LINE, Setting, dump_config, read_config, read_flag
from optimist.config.validate import to_plain

EVALUATION_OPTIONS = {"path", "val_path", "split", "split_by", "format", "encoding", "quoted", "cache_dir"}
EVALUATION_OPTIONS |= {"text_column", "shape", "columns", "ignore_columns", "answer_form"}
EVALUATION_OPTIONS |= {"prompt_style", "mask_prompt", "template_date", "parse_special_tokens"}
_CHECKED_BY_DEFAULT = {**FINETUNING, "optim.name": "oftrl", "optim.learning_rate": 1e-5, "optim.max_norm": None}


@dataclass
class CommandLine:
    configs: list[str] = field(default_factory=list)
    flags: list[Setting] = field(default_factory=list)
    print_config: bool = False


def split_words(words: list[str], schema: Schema = PRETRAIN) -> CommandLine:
    line = CommandLine()
    pending = list(reversed(words))
    while pending:
        is_first = len(pending) == len(words)
        word = pending.pop()
        if word == "--print_config":
            line.print_config = True
        elif word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            if not equals:
                value = pending.pop() if pending and not pending[-1].startswith("--") else _implied_value(key, schema)
            if key == "config":
                line.configs.append(value)
            elif value.startswith(("[", "{")) and schema.takes_only_text(key):  # such as the pattern [a-z]
                line.flags.append(Setting(tuple(key.split(".")), value, COMMAND_LINE, value))
            else:
                line.flags += read_flag(key, value)
        else:
            settings = None if word.startswith("-") else translate.read_positional(word, is_first, schema.recipe)
            if not settings:
                raise UsageError(
                    f"{word!r} belongs to no option. Options look like --train.max_steps 100. Quote a glob or a list."
                )
            line.flags += settings
    return line


def parse(
    words: list[str],
    command: str = "pretrain",
    description: str | None = None,
    schema: Schema = PRETRAIN,
    complete: Callable[[Any], Any] = with_fixed_defaults,
) -> Any:
    """The arguments, of the schema's class. Exits after `--help` and `--print_config`, which shows `complete(args)`."""
    if {"--help", "-h", "--help_all"} & set(words):
        parser = schema.parser("all" if "--help_all" in words else "main")
        parser.prog = f"optimist {command}"
        parser.description = description
        parser.print_help()
        raise SystemExit(0)
    line = split_words(words, schema)
    args = resolve([*map(read_config, line.configs), line.flags], schema=schema)
    if line.print_config:
        print(dump_config(complete(args)), end="")
        raise SystemExit(0)
    return args


def parse_either(words: list[str]) -> Any:
    """The arguments of the recipe that the first word names, or else of the one that has all the options."""
    if words[:1] in (["pretrain"], ["finetune"]):
        return parse(words[1:], "plan", schema=FINETUNE if words[0] == "finetune" else PRETRAIN)
    line = split_words(words, FINETUNE)
    settings = [*(setting for config in line.configs for setting in read_config(config)), *line.flags]
    if words and "=" not in words[0] and not words[0].startswith("-"):  # a leading model name suits both
        settings = [setting for setting in settings if setting.value != words[0]]
    own = FINETUNE.options.keys() - PRETRAIN.options.keys()
    is_finetuning = any(setting.key.startswith(tuple(own)) for setting in settings)
    if not any(setting.key == "initial_checkpoint_dir" for setting in settings):
        is_finetuning = is_finetuning or any(setting.key.startswith(("lora", "quantize")) for setting in settings)
    return parse(words, "plan", schema=FINETUNE if is_finetuning else PRETRAIN)


def read_overrides(overrides: Mapping[str, Any]) -> list[Setting]:
    """Python values by dotted or nested key. They count as flags."""
    settings = []
    for key, given in overrides.items():
        value = to_plain(given, key)
        if isinstance(value, dict):
            settings += read_flag(key, json.dumps(value, ensure_ascii=False))
        else:
            settings.append(Setting(tuple(key.split(".")), value, COMMAND_LINE, value if type(value) is str else None))
    return settings


def evaluation_data(settings: list[Setting]) -> ExampleArgs:
    """The `data.*` options of `evaluate` and `generate`."""
    values: dict[str, Any] = {}
    for setting in settings:
        name = FINETUNE.find_option(setting).removeprefix("data.")
        if name not in EVALUATION_OPTIONS:
            raise UsageError(f"--{setting.key} cannot apply to a trained model.")
        value = FINETUNE.convert(setting)
        values[name] = values.get(name, {}) | {setting.path[2]: value} if setting.path[2:] else value
    return ExampleArgs(**values)


def optimizer_options(settings: list[Setting]) -> OptimArgs:
    """The `optim.*` options of `check-optimizer`."""
    for setting in settings:
        if setting.path[0] != "optim":
            raise UsageError(f"--{setting.key} cannot apply to check-optimizer, which takes only --optim.* options.")
    return PRETRAIN.build(_CHECKED_BY_DEFAULT | merge(settings, PRETRAIN)).optim


def _implied_value(key: str, schema: Schema) -> str:
    if schema.accepts_bool(translate.resolve_alias(key)):
        return "true"
    if key != "config":
        schema.find_option(read_flag(key, "")[0])
    raise UsageError(f"--{key} needs a value.")
