"""Which files a path means, and what format each has."""

import dataclasses
import glob
import hashlib
import os
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from args import DataArgs, UsageError
from optimist import console
from optimist.files import stamp

COMPRESSIONS = (".gz", ".gzip", ".zst", ".zstd")
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **{".json": "json", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"},
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
# Read as plain text, these would train the model on their syntax without anyone noticing.
_OTHER_TABLES = (".arrow", ".feather", ".xlsx", ".xls", ".ods")
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}


@dataclass(frozen=True)
class SourceFile:
    path: Path
    format: str
    text_column: str = "text"
    encoding: str = "utf-8"
    quoted: bool = True

    def stamp(self) -> list[object]:
        """Changes whenever the documents might, without reading them."""
        try:
            return [*stamp(self.path), self.format, self.text_column, self.encoding, self.quoted]
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}.") from error


def find_files(location: str | list[str], data: DataArgs, option: str) -> list[SourceFile]:
    """The files of a path, a folder, a glob or a list of them, in an order that is the same on every machine."""
    files = []
    for entry in [location] if isinstance(location, str) else location:
        root = Path(entry).expanduser()
        matches = [root] if root.exists() else sorted(map(Path, glob.glob(str(root), recursive=True)))
        if not matches:
            raise UsageError(f"{option}: there is no file or folder {entry}.", option)
        for match in matches:
            files += _in_folder(match, data, option) if match.is_dir() else [match]
    reading = data.text_column, data.encoding, data.quoted
    return [SourceFile(path, _format_of(path, data), *reading) for path in dict.fromkeys(files)]


def validation_files(data: DataArgs) -> dict[str, list[SourceFile]]:
    """The files of each validation set, by name. A set without a name has the empty one."""
    paths = {"": data.val_path} if isinstance(data.val_path, str) else data.val_path or {}
    return {name: find_files(path, data, "data.val_path") for name, path in paths.items()}


def training_files(data: DataArgs) -> list[list[SourceFile]]:
    """The files of each corpus in the mixture."""
    return [standard_library() if path is None else find_files(path, data, "data.path") for path, _ in data.mixture()]


def without_held_out(sources: list[SourceFile], validation: dict[str, list[SourceFile]]) -> list[SourceFile]:
    held_out = {source.path.resolve() for group in validation.values() for source in group}
    kept = [source for source in sources if source.path.resolve() not in held_out] if held_out else sources
    if kept != sources:
        console.warn(f"data.val_path's files are in data.path too, {'and are not' if kept else 'so are'} trained on.")
    return kept or sources


def mixture_names(data: DataArgs, unnamed: str) -> list[str]:
    names = [unnamed if p is None else p if isinstance(p, str) else " + ".join(p) for p, _ in data.mixture()]
    if len(set(names)) < len(names):
        raise UsageError("data.path lists a corpus twice. Add up its weights.", "data.path")
    return names


def standard_library() -> list[SourceFile]:
    """The running Python's own source, about 10 MB, shuffled so that any range of files is a fair sample."""
    root = Path(sysconfig.get_path("stdlib"))
    files: list[Path] = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in _NOT_THE_LIBRARY and name.isidentifier()]
        # _sysconfigdata holds the paths of the machine that built this Python.
        files += [Path(folder, name) for name in names if name.endswith(".py") and "sysconfigdata" not in name]
    if not files:
        raise UsageError(f"this Python has no source files in {root} to train on. Give a corpus with --data.path.")
    files.sort(key=lambda path: hashlib.sha256(path.relative_to(root).as_posix().encode()).digest())
    return [SourceFile(path, "text") for path in files]


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _format_of(path: Path, data: DataArgs) -> str:
    if data.format != "auto":
        return data.format
    if _suffix(path) in _OTHER_TABLES:
        raise UsageError(
            f"{path} is a table in a format that Optimist does not read. Save it as CSV, JSONL or Parquet."
        )
    return FORMATS.get(_suffix(path), "text")


def _in_folder(folder: Path, data: DataArgs, option: str) -> list[Path]:
    visible: list[Path] = []
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        visible += [Path(parent, name) for name in names if not name.startswith(".")]
    visible.sort()

    def format_by_name(path: Path) -> str | None:
        return FORMATS.get(_suffix(path))

    if data.format == "auto":
        # Beside shards of records a README is no part of the corpus, and beside any other data a .json or a table is
        # more likely to describe it.
        records = [path for path in visible if format_by_name(path) in ("jsonl", "parquet")]
        tables = [path for path in visible if format_by_name(path) in ("json", "csv", "tsv")]
        texts = [path for path in visible if format_by_name(path) == "text"]
        if records or tables:
            texts = [path for path in texts if path.stem.lower() not in ("readme", "license")]
        chosen = sorted(records + texts) or tables
    else:
        chosen = [path for path in visible if format_by_name(path) in (None, data.format)]
    if not chosen:
        raise UsageError(
            f"{option}: {folder} holds no {', '.join(FORMATS)} files. For other names, set --data.format.", option
        )
    if left_out := sorted(set(visible) - set(chosen)):
        examples = ", ".join(path.name for path in left_out[:3])
        console.warn(
            f"left out {console.plural(len(left_out), 'file')} in {folder} by name, such as {examples}. "
            "If they are text under another name, give a glob or --data.format."
        )
    return chosen


Data = TypeVar("Data", bound=DataArgs)
PLACEHOLDER = "{rank}"


def rank_data(data: Data, rank: int, ranks: int, ranks_here: int) -> Data:
    """The arguments with this rank's paths alone. `ranks_here` are those on its machine."""
    path, val_path = _filled(data.path, rank), _filled(data.val_path, rank)
    if path == data.path and ranks > 1:
        if isinstance(path, list) and len(path) == ranks and isinstance(path[0], str):
            path = path[rank]
        elif ranks_here > 1 or not isinstance(path, str):
            sources = find_files(path, data, "data.path") if isinstance(path, str) else []
            if len(sources) != ranks:
                raise UsageError(
                    f"each of the {ranks} participants needs its own data. Give data.path a list of {ranks} paths, a "
                    f"folder or glob of {ranks} files, or a path with {PLACEHOLDER} in it.",
                    "data.path",
                )
            path = str(sources[rank].path)
    return dataclasses.replace(data, path=path, val_path=val_path)


def _filled(paths: Any, rank: int) -> Any:
    if isinstance(paths, list):
        return [_filled(path, rank) for path in paths]
    if isinstance(paths, dict):
        return {key: _filled(path, rank) for key, path in paths.items()}
    return paths.replace(PLACEHOLDER, str(rank)) if isinstance(paths, str) else paths
