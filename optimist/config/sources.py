"""Reads presets, YAML files and flags into lists of `Setting`s, which record their origin for error messages."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

import config_hub
from args import CONFIG_FORMAT_VERSION, RunArgs, UsageError
from optimist.utils.text import as_text, did_you_mean, first_invalid_character
from optimist.utils.urls import without_credentials

MAX_FILE_CHARACTERS = 1 << 20
MAX_VALUES = 50_000
MAX_DEPTH = 32
COMMAND_LINE = "the command line"
_PRESETS_DIR = Path(config_hub.__file__).parent


@dataclass(frozen=True)
class Setting:
    path: tuple[str, ...]
    value: Any
    origin: str
    text: str | None = None
    """The scalar as it was typed, for options that take text: a run may be named `007` or `no`."""
    from_preset: bool = False
    file: Path | None = None
    """The config that the user named, if it is from one."""

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def is_flag(self) -> bool:
        return self.origin == COMMAND_LINE

    def renamed(self, key: str) -> "Setting":
        return dataclasses.replace(self, path=tuple(key.split(".")))

    def implies(self, key: str, value: Any) -> "Setting":
        return Setting(tuple(key.split(".")), value, self.origin)

    def error(self, message: str) -> UsageError:
        return UsageError(message if self.is_flag else f"{self.origin}: {message}")


class _Loader(yaml.SafeLoader):
    """Unlike YAML 1.1, reads 1e-4 as a float, 3e9 as an integer, 010 as ten, and dates as text."""

    def construct_scientific(self, node: yaml.ScalarNode) -> int | float:
        number = Decimal(node.value.replace("_", ""))
        return int(number) if number.adjusted() < 20 and number == number.to_integral_value() else float(number)

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value.replace("_", "")) if re.fullmatch(r"[-+]?[\d_]{1,100}", node.value) else node.value


_SCIENTIFIC = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)[eE][-+]?\d{1,3}$")
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith(":timestamp")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _first in "-+.0123456789":
    _Loader.yaml_implicit_resolvers[_first].insert(0, ("!scientific", _SCIENTIFIC))
    _Loader.yaml_implicit_resolvers[_first].append(("tag:yaml.org,2002:int", re.compile(r"[-+]?\d[\d_]*$")))
_Loader.add_constructor("!scientific", _Loader.construct_scientific)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


def read_file(path: Path, label: str | None = None) -> list[Setting]:
    label = label or str(path)
    try:
        with as_text(path.open("rb")) as stream:
            text = stream.read(MAX_FILE_CHARACTERS + 1)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {label}: {getattr(error, 'strerror', error)}.") from error
    if len(text) > MAX_FILE_CHARACTERS:
        raise UsageError(f"{label} is too large for a config: the limit is {MAX_FILE_CHARACTERS:,} characters.")
    position = first_invalid_character(text)
    if position is not None:
        line = text.count("\n", 0, position) + 1
        raise UsageError(f"{label}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
    try:
        settings = _parse(text, (), label)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{label}, line {mark.line + 1}" if mark else label
        raise UsageError(f"{where}: not valid YAML: {getattr(error, 'problem', error)}.") from error
    if any(not setting.path and setting.value not in (None, {}) for setting in settings):
        raise UsageError(f"{label} must hold `key: value` lines.")
    return [setting for setting in settings if setting.path]


def read_flag(key: str, text: str) -> list[Setting]:
    path = tuple(key.split("."))
    if key.startswith("data.columns.") and "{" in text:  # a format string, in which a shell cannot type a newline
        text = text.replace("\\n", "\n")
        return [Setting(path, text, COMMAND_LINE, text)]
    if text.startswith(("{", "[")) or re.fullmatch(r"[\w.+~-]+", text):
        try:
            settings = _parse(text, path, COMMAND_LINE)
        except yaml.YAMLError:  # it may be a glob; otherwise the option's type check rejects it
            settings = []
        if settings and (text[0] in "{[" or not isinstance(settings[0].value, str | list)):
            return settings
    return [Setting(path, text, COMMAND_LINE, text)]


def from_mapping(mapping: dict[str, Any], origin: str) -> list[Setting]:
    """Builds settings from dotted keys and their values."""
    return [Setting(tuple(key.split(".")), value, origin) for key, value in mapping.items()]


def _parse(text: str, prefix: tuple[str, ...], label: str) -> list[Setting]:
    depth = 0
    for event in yaml.parse(text, _Loader):  # building the nodes recurses, so the depth is checked first
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise UsageError(f"{label} nests more than {MAX_DEPTH} levels deep.")
    loader = _Loader(text)
    root = loader.get_single_node()
    if root is None:
        return []
    _check_expanded_size(root, label)
    return list(_flatten(loader, root, prefix, label, root.start_mark.line))


def _check_expanded_size(root: yaml.Node, label: str) -> None:
    pending = [(root, 0)]
    seen = 0
    while pending:
        node, depth = pending.pop()
        seen += 1
        if seen > MAX_VALUES or depth > MAX_DEPTH:
            raise UsageError(f"{label} expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            names = set()
            for key, child in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise UsageError(f"{label}, line {key.start_mark.line + 1}: a key must be text.")
                if key.value in names:
                    raise UsageError(f"{label}, line {key.start_mark.line + 1}: {key.value} is set twice.")
                names.add(key.value)
                pending.append((child, depth + 1))


def _flatten(loader: _Loader, node: yaml.Node, path: tuple[str, ...], label: str, line: int) -> Iterator[Setting]:
    if isinstance(node, yaml.MappingNode) and node.value and node.tag == "tag:yaml.org,2002:map":
        loader.flatten_mapping(node)
        for key, child in node.value:
            # Dots separate keys, but not in the names of validation sets or of a study's arms and sizes.
            parts = [key.value] if path[-1:] in (("val_path",), ("arms",), ("sizes",)) else key.value.split(".")
            yield from _flatten(loader, child, (*path, *parts), label, key.start_mark.line)
        return
    origin = label if label == COMMAND_LINE else f"{label}, line {line + 1}"
    try:
        value = loader.construct_object(node, deep=True)
    except (ValueError, KeyError) as error:
        raise UsageError(f"{origin}: cannot read the value of {'.'.join(path)}.") from error
    yield Setting(path, value, origin, node.value if isinstance(node, yaml.ScalarNode) else None)


def presets() -> dict[str, Path]:
    paths = sorted(_PRESETS_DIR.rglob("*.yaml"))
    return {path.relative_to(_PRESETS_DIR).with_suffix("").as_posix(): path for path in paths}


def summary(path: Path) -> str:
    """A preset's description, which is the comment on its first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")


def find_config(name: str, beside: Path = Path()) -> Path:
    path = beside / Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    known = presets()
    preset = name.removeprefix("config_hub/").removesuffix(".yaml")
    if preset not in known:
        nearest = did_you_mean(preset, known)
        raise UsageError(f"--config: {name} is neither a file nor a preset.{nearest} `optimist presets` lists them.")
    return known[preset]


def read_config(name: str, beside: Path = Path()) -> list[Setting]:
    path = find_config(name, beside)
    is_preset = path.resolve().is_relative_to(_PRESETS_DIR.resolve())
    return [dataclasses.replace(setting, from_preset=is_preset, file=path) for setting in read_file(path, name)]


def public_options(args: RunArgs) -> dict[str, Any]:
    """The options as they may be printed, stored or logged."""
    return without_credentials(dataclasses.asdict(args))


def dump_config(args: RunArgs) -> str:
    fields = {"format_version": CONFIG_FORMAT_VERSION, **public_options(args)}
    del fields["trust_remote_code"]  # only the user may say so, never a run's files
    return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)
