"""From the words of a command line to a run's arguments."""

from dataclasses import dataclass, field
from typing import Any

from args import UsageError
from optimist.config import translate as spellings
from optimist.config.resolve import resolve
from optimist.config.schema import PRETRAIN, Schema
from optimist.config.sources import Setting, dump_config, read_config, read_flag


@dataclass
class CommandLine:
    configs: list[str] = field(default_factory=list)
    flags: list[Setting] = field(default_factory=list)
    print_config: bool = False


def split_words(words: list[str], schema: Schema = PRETRAIN) -> CommandLine:
    line = CommandLine()
    pending = list(reversed(words))
    while pending:
        is_first, word = len(pending) == len(words), pending.pop()
        if word == "--print_config":
            line.print_config = True
        elif word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            if not equals:
                value = pending.pop() if pending and not pending[-1].startswith("--") else _value_alone(key, schema)
            if key == "config":
                line.configs.append(value)
            else:
                line.flags += read_flag(key, value)
        elif not word.startswith("-") and (settings := spellings.read_word(word, is_first, schema.recipe)):
            line.flags += settings
        else:
            raise UsageError(
                f"{word!r} belongs to no option. Options look like --train.max_steps 100. Quote a glob or a list."
            )
    return line


def parse(
    words: list[str], command: str = "pretrain", description: str | None = None, schema: Schema = PRETRAIN
) -> Any:
    """The arguments, of the schema's class. Exits after `--help` and `--print_config`."""
    if "--help" in words or "-h" in words:
        parser = schema.parser(with_help=True)
        parser.prog, parser.description = f"optimist {command}", description
        parser.print_help()
        raise SystemExit(0)
    line = split_words(words, schema)
    args = resolve([*map(read_config, line.configs), line.flags], schema=schema)
    if line.print_config:
        print(dump_config(args), end="")
        raise SystemExit(0)
    return args


def _value_alone(key: str, schema: Schema) -> str:
    if schema.takes_true(spellings.our_name(key)):
        return "true"
    if key != "config":
        schema.option_of(read_flag(key, "")[0])
    raise UsageError(f"--{key} needs a value.")
