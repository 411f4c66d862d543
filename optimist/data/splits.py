"""Tells a folder's training, validation and test files apart by their names."""

import re
from pathlib import Path
from typing import NamedTuple

from args import DataArgs, UsageError
from optimist import console
from optimist.data.sources import SourceFile, find_files

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val")


class Splits(NamedTuple):
    train: list[SourceFile]
    val: list[SourceFile]
    test: list[SourceFile]

    def held_out(self, part: str) -> list[SourceFile]:
        return self.test if part == "test" else self.val


def find_splits(location: str | list[str], data: DataArgs, option: str) -> Splits:
    return _assign(location, find_files(location, data, option))


def check_has_part(data: DataArgs, part: str | None) -> None:
    """For `evaluate`. It also finds a mistyped path."""
    with console.muted():
        splits = find_splits(data.path or "", data, "data.path")
    if part and data.split is None and not splits.held_out(part):
        raise UsageError(
            f"--eval.part cannot apply: data.split is not set, and it needs a split or a folder's {part} files."
        )


def warn_of_pooled_splits(location: str | list[str], sources: list[SourceFile]) -> None:
    """Pretraining reads them all, since a corpus may well have a folder called test."""
    splits = _assign(location, sources)
    if others := splits.val + splits.test:
        console.warn(
            f"data.path includes {console.plural(len(others), 'file')} named like validation or test data, such as "
            f"{others[0].path}. To hold such files out, name only the others in data.path, and see data.val_path."
        )


def _assign(location: str | list[str], sources: list[SourceFile]) -> Splits:
    """A file that is named by its own path is for training. So are all those of a folder that has only one split."""
    entries = [Path(entry).expanduser() for entry in ([location] if isinstance(location, str) else location)]
    named, roots = set(entries), list(dict.fromkeys(_root_of(entry) for entry in entries if not entry.is_file()))
    by_root: dict[Path, dict[SourceFile, str]] = {}
    for source in sources:
        root = next((root for root in roots if source.path.parts[: len(root.parts)] == root.parts), None)
        if root is not None and source.path not in named:
            by_root.setdefault(root, {})[source] = _split_of(source.path.parts[len(root.parts) :], source.format)
    names = {source: name for found in by_root.values() if len({*found.values()}) > 1 for source, name in found.items()}
    return Splits(*([source for source in sources if names.get(source, "train") == name] for name in Splits._fields))


def _root_of(entry: Path) -> Path:
    """A folder itself, or the part of a glob before its first wildcard."""
    return next((folder for folder in (entry, *entry.parents) if folder.is_dir()), Path())


def _split_of(names: tuple[str, ...], data_format: str) -> str:
    """The innermost name decides. A text file may be a document with a title, so there the whole name must."""
    for name in reversed(names):
        words = re.findall("[a-z]+", (name.partition(".")[0] if data_format == "text" else name).lower())
        found = {_SPLITS[word] for word in words if word in _SPLITS}
        if found and (data_format != "text" or len(words) == 1):
            return "train" if "train" in found else max(found)
    return "train"
