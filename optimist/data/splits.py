"""Tells a folder's training, validation and test files apart by their names."""

import re
from pathlib import Path
from typing import NamedTuple

from args import DataArgs, UsageError
from optimist.data.sources import SourceFile, find_files
from optimist.storage import remote
from optimist.utils import console

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val")
_HUB_METADATA = re.compile(r"dataset_(infos?|dict)\.json")


class Splits(NamedTuple):
    train: list[SourceFile]
    val: list[SourceFile]
    test: list[SourceFile]

    def held_out(self, part: str) -> list[SourceFile]:
        return self.test if part == "test" else self.val


def find_splits(location: str | list[str], data: DataArgs, option: str) -> Splits:
    sources = find_files(location, data, option)
    sources = [source for source in sources if not _HUB_METADATA.fullmatch(source.path.name)] or sources
    splits = _assign(location, sources)
    if not (splits.val or splits.test) and all(_exact_split(each.path.name) in ("val", "test") for each in sources):
        _check_no_training_file_is_skipped(location, sources, option)
    return splits


def _check_no_training_file_is_skipped(location: str | list[str], sources: list[SourceFile], option: str) -> None:
    """A folder's JSON and CSV files are skipped beside JSONL files."""
    read = {source.path for source in sources}
    for entry in [location] if isinstance(location, str) else location:
        folder = Path(entry).expanduser()
        if not folder.is_dir():
            continue
        for path in folder.glob("train.*"):
            if path not in read and path.suffix in (".json", ".csv", ".tsv"):
                raise UsageError(f"{option}: {path} has another format than the files beside it. Give '{entry}/*'.")


def check_has_part(data: DataArgs, part: str | None) -> None:
    """For `evaluate`. It also finds a mistyped path."""
    with console.muted():
        splits = find_splits(data.path or "", data, "data.path")
    if part and data.split is None and not splits.held_out(part):
        raise UsageError(
            f"--eval.part cannot apply: data.split is not set, and it needs a split or a folder's {part} files."
        )


def _assign(location: str | list[str], sources: list[SourceFile]) -> Splits:
    """A file that is named by its own path is for training. So are all those of a folder that has only one split."""
    entries = [remote.as_path(entry) for entry in ([location] if isinstance(location, str) else location)]
    named = set(entries)
    roots = list(dict.fromkeys(_root_of(entry) for entry in entries if not entry.is_file()))
    by_root: dict[Path, dict[SourceFile, tuple[str, ...]]] = {}
    for source in sources:
        root = next((root for root in roots if source.path.parts[: len(root.parts)] == root.parts), None)
        if root is not None and source.path not in named:
            by_root.setdefault(root, {})[source] = source.path.parts[len(root.parts) :]
    names: dict[SourceFile, str] = {}
    for paths in by_root.values():
        found = _splits_in_folder(paths)
        if len(set(found.values())) > 1:
            names |= found
    return Splits(*([source for source in sources if names.get(source, "train") == name] for name in Splits._fields))


def _root_of(entry: Path) -> Path:
    """A folder itself, or the part of a glob before its first wildcard."""
    return next((folder for folder in (entry, *entry.parents) if folder.is_dir()), Path())


def _splits_in_folder(paths: dict[SourceFile, tuple[str, ...]]) -> dict[SourceFile, str]:
    """A word in a longer name may be a topic, as in blood_test. It counts beside a file for training, or a namesake."""
    exact = {source: next(filter(None, map(_exact_split, names)), None) for source, names in paths.items()}
    if not all(exact.values()):  # among other documents, docs/testing.md and src/eval.py are just two more
        exact = {
            source: _split_of_text(paths[source]) if source.format == "text" else exact[source] for source in paths
        }
    words = {source: _words("/".join([*names[:-1], names[-1].partition(".")[0]])) for source, names in paths.items()}
    loose = {
        source: None if source.format == "text" else next((_SPLITS[w] for w in reversed(found) if w in _SPLITS), None)
        for source, found in words.items()
    }
    has_training = "train" in (*exact.values(), *loose.values())
    stems = {tuple(found) for source, found in words.items() if not loose[source]}

    def split_of(source: SourceFile) -> str:
        has_namesake = tuple(word for word in words[source] if word not in _SPLITS) in stems
        return exact[source] or (loose[source] if has_training or has_namesake else None) or "train"

    return {source: split_of(source) for source in paths}


def _split_of_text(names: tuple[str, ...]) -> str | None:
    """Only a folder or a .txt file at the top counts."""
    return _exact_split(names[0]) if names[1:] or "txt" in names[0].lower().split(".") else None


def _exact_split(name: str) -> str | None:
    """For a name, or a part of it between dots, that says nothing else."""
    for part in name.split("."):
        words = [word for word in _words(part) if word not in ("set", "data", "split", "of")]
        if len(words) == 1 and words[0] in _SPLITS:
            return _SPLITS[words[0]]
    return None


def _words(name: str) -> list[str]:
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    stems = [re.sub("(set|data)$", "", word) for word in words]
    return [stem if stem in _SPLITS else word for word, stem in zip(words, stems, strict=True)]
