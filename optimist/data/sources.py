"""Resolves data paths, directories and globs to files, and detects each file's format from its name."""

import dataclasses
import glob
import hashlib
import json
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from args import DataArgs, UsageError
from optimist.data.pretrain.token_files import listing
from optimist.data.skipped_files import check_skipped
from optimist.storage import remote
from optimist.utils import console, urls
from optimist.utils.files import fingerprint, stamp

# Raise it with any change to which files are read, or to what they become. A run that started with a lower one then
# goes on with the new reading, and says so.
READING_VERSION = 3
RANK_PLACEHOLDER = "{rank}"
COMPRESSIONS = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".lzma", ".bz2")
COMPRESSION_RATIO = 3
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".jl"), "jsonl"),
    **{".json": "json", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"},
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
}
# Read as plain text, these would train the model on their syntax without anyone noticing.
_UNSUPPORTED_TABLES = (".xlsx", ".xls", ".ods")
_ARCHIVES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".7z", ".rar")
_STDLIB_EXCLUDED = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}
_DOCUMENTATION_NAMES = ("readme", "license")
_METADATA_NAME = re.compile(r"((.*[-_.])?(meta(_?data)?|manifest|config)|(dataset_)?infos?|index|stats|schema)[-_\d]*")
_SPLIT_WORDS = {"train", "training", "test", "val", "valid", "validation", "dev", "eval", "data", "dataset"}
_MAX_SIDECAR_RATIO = 10  # if a.csv is much larger than a.txt, the text describes the table
_MAX_METADATA_SHARE = 0.05

Data = TypeVar("Data", bound=DataArgs)


@dataclasses.dataclass(frozen=True)
class SourceFile:
    path: Path
    format: str
    text_column: str = "text"
    encoding: str = "utf-8"
    quoted: bool = True
    may_be_misnamed: bool = False
    """Whether it counts as text only for its name."""
    index: Path | None = None
    """For a file of token ids, the one that describes it."""
    listing: str = dataclasses.field(default="", compare=False)
    """A hash of the sizes of all files under the path that it was found by, whether or not they are read."""

    def identity(self) -> object:
        """The same for every path and link to a file."""
        if isinstance(self.path, remote.RemotePath):
            return self.path.url
        try:
            status = os.stat(self.path)
        except OSError:  # reading it reports that
            return self.path
        return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(self.path)

    def stamp(self) -> list[object]:
        """A cache key that changes whenever the documents might, computed without reading them."""
        try:
            # JSON lines under an unknown suffix are refused, unless the format was given. So the two differ.
            checked = ["checked"] if self.may_be_misnamed and _format_by_name(self.path) is None else []
            return [*stamp(self.path), self.format, self.text_column, self.encoding, self.quoted, *checked]
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}.") from error


def fingerprint_files(groups: Iterable[list[SourceFile]]) -> str:
    """It outlasts a move of the files and a change in how they are read, and nearly any edit changes it."""
    return fingerprint(sorted({source.listing for group in groups for source in group}))


def find_files(location: str | list[str], data: DataArgs, option: str) -> list[SourceFile]:
    """The files of a path, a directory, a glob or a list of them, in an order that is the same on every machine."""
    paths: list[Path] = []
    skipped: set[Path] = set()
    displaced_tables: set[Path] = set()
    listed: set[Path] = set()
    folders: dict[Path, tuple[list[Path], list[Path]]] = {}
    for entry in [location] if isinstance(location, str) else location:
        if urls.has_lost_credentials(entry):
            raise UsageError(
                f"{option}: the credentials of {entry} were not stored. Give the URL again with --{option}. "
                "Its signature may be a new one.",
                option,
            )
        matches = _expand(entry)
        if not matches:
            raise UsageError(f"{option}: there is no file or folder {urls.without_credentials(entry)}.", option)
        for match, visible in matches:
            if visible is None:
                paths.append(match)
                continue
            listed.update(visible)
            visible, selected = _select_in_folder(visible, data)
            if not selected:
                problem = f"{match} has no {', '.join([*FORMATS, *listing.SUFFIXES])} files"
                raise UsageError(f"{option}: {problem}. For other names, set --data.format.", option)
            paths += selected
            folders[match] = visible, selected
            skipped.update(visible)
            if data.format == "auto":
                displaced_tables.update(_displaced_tables(visible, selected))

    # A file that one directory skips may be named by another entry or match.
    table = min(displaced_tables.difference(paths), key=str, default=None)
    if table:
        advice = f"Choose with --data.format {_format_by_name(table)} or --data.format text, or give a glob"
        raise UsageError(f"{option}: {table} is a table in a folder that also has text files. {advice}.", option)
    skipped = skipped.difference(paths)
    for folder, (visible, selected) in folders.items() if data.format == "auto" and not data.token_dtype else ():
        _weigh_skipped(option, folder, selected, skipped.intersection(visible))
    if skipped:
        examples = console.printable(", ".join(sorted(map(str, skipped))[:3]))
        console.say(
            f"In {option}, skipped {console.plural(len(skipped), 'file')} by name, such as {examples}. "
            "To read them, give a glob or --data.format."
        )
    reading = data.text_column, data.encoding, data.quoted
    is_by_name = data.format == "auto"
    sizes = fingerprint(sorted(_size(path) for path in listed.union(paths)))
    if _reads_token_files(data):  # a glob may match their indexes too
        paths = [listing.tokens_of_index(path) if listing.is_index(path) else path for path in paths]
    formats = {path: _detect_format(path, data) for path in _deduplicate(paths, option)}
    token_files = [path for path, kind in formats.items() if kind == "tokens"]
    if token_files:
        other = next((path for path in formats if formats[path] != "tokens" and path.name != "index.json"), None)
        if other:
            raise UsageError(f"{option} has token ids in {token_files[0]}, and text in {other}. Mix them by weight.")
        parents = {path.parent for path in listed}
        indexes = listing.with_indexes(token_files, lambda p: p in listed if p.parent in parents else _is_there(p))
        return [SourceFile(path, "tokens", index=index, listing=sizes) for path, index in indexes.items()]
    return [
        SourceFile(path, kind, *reading, is_by_name and kind == "text", listing=sizes) for path, kind in formats.items()
    ]


def _weigh_skipped(option: str, folder: Path, selected: list[Path], skipped: set[Path]) -> None:
    if not skipped:
        return
    stems = {_without_compression(path).with_suffix("") for path in selected}

    def weight(path: Path, is_read: bool) -> float:
        stem = _without_compression(path).with_suffix("")
        if stem.name.lower() in _DOCUMENTATION_NAMES or (not is_read and _METADATA_NAME.fullmatch(stem.name.lower())):
            return 0
        # It may be the same data in a larger format, or embeddings of it.
        is_doubtful = not is_read and (stem in stems or listing.is_token_file(path))
        is_packed = path != _without_compression(path) or _format_by_name(path) == "parquet"
        return _size(path) * (COMPRESSION_RATIO if is_packed else 1) / (_MAX_SIDECAR_RATIO if is_doubtful else 1)

    read, others = {path: weight(path, True) for path in selected}, {path: weight(path, False) for path in skipped}
    check_skipped(
        option, str(folder), read, others, lambda path: bool(_format_by_name(path) or listing.is_token_file(path))
    )


def _expand(entry: str) -> list[tuple[Path, list[Path] | None]]:
    """Each file or folder that it names, and a folder's visible files. It may be the prefix of Megatron's two files."""
    root = remote.as_path(entry)
    if isinstance(root, remote.RemotePath):
        found: Any = root.files() or root.with_name(f"{root.name}.bin").files()
        is_folder = found and root in found[0].parents
        return [(root, found)] if is_folder else [(path, None) for path in found]
    matches = [root] if root.exists() else sorted(_glob(root)) or [*filter(Path.is_file, [Path(f"{root}.bin")])]
    return [(each, sorted(p for _, paths in _walk(each) for p in paths) if each.is_dir() else None) for each in matches]


def _select_in_folder(visible: list[Path], data: DataArgs) -> tuple[list[Path], list[Path]]:
    """The files that might be data, and those that are."""
    saved = [path for state in visible if state.name == "state.json" for path in _saved_dataset_files(state)]
    if saved:  # the other Arrow files there are what `datasets` has cached
        return saved, saved
    selected = _select_files(visible, data.format)
    token_files = [path for path in visible if listing.is_token_file(path)] if _reads_token_files(data) else []
    stems = {path.with_suffix("") for path in token_files}

    def describes_them(path: Path) -> bool:
        """As a README does, litdata's index.json, or OLMo's table of a file's documents."""
        stem = _without_compression(path).with_suffix("")
        is_metadata = _format_by_name(path) in ("json", "csv") and _METADATA_NAME.fullmatch(stem.name.lower())
        is_olmos = path.name.endswith(".csv.gz") and stem in stems
        return bool(is_metadata or is_olmos or stem.name.lower() in _DOCUMENTATION_NAMES)

    # Beside other data, they may be anything, such as embeddings.
    if token_files and (data.format == "tokens" or data.token_dtype or all(map(describes_them, selected))):
        return [path for path in visible if not listing.is_index(path) and path.name != "index.json"], token_files
    return visible, selected


def _saved_dataset_files(state: Path) -> list[Path]:
    """Those that `save_to_disk` lists in its state.json."""
    try:
        return [state.with_name(entry["filename"]) for entry in json.loads(state.read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError):
        return []


def _reads_token_files(data: DataArgs) -> bool:
    return data.format in ("auto", "tokens")


def mixture_names(data: DataArgs, unnamed: str) -> list[str]:
    """What messages and metrics call each corpus."""
    paths = [unnamed if path is None else path for path, _ in data.mixture()]
    if any(paths.count(path) > 1 for path in paths):
        raise UsageError("data.path lists a corpus twice. List it once, with the sum of its weights.", "data.path")
    names: list[str] = []
    for path, given in zip(urls.without_credentials(paths), data.mixture_names(), strict=True):
        name = given or (path if isinstance(path, str) else " + ".join(path))
        names.append(f"{name} ({len(names) + 1})" if name in names else name)  # URLs may differ only in what is hidden
    return names


def standard_library() -> list[SourceFile]:
    """The running Python's own source, about 10 MB, shuffled so that any range of files is a fair sample."""
    root = Path(sysconfig.get_path("stdlib"))
    files: list[Path] = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in _STDLIB_EXCLUDED and name.isidentifier()]
        # _sysconfigdata holds the paths of the machine that built this Python.
        files += [Path(folder, name) for name in names if name.endswith(".py") and "sysconfigdata" not in name]
    if not files:
        raise UsageError(f"this Python has no source files in {root} to train on. Give a corpus with --data.path.")
    files.sort(key=lambda path: hashlib.sha256(path.relative_to(root).as_posix().encode()).digest())
    return [SourceFile(path, "text") for path in files]


def rank_data(data: Data, rank: int, ranks: int, ranks_here: int) -> Data:
    """The arguments with only this participant's paths. `ranks_here` is the number of ranks on its machine."""
    path, val_path = _fill_rank(data.path, rank), _fill_rank(data.val_path, rank)
    if path == data.path and ranks > 1:
        if isinstance(path, list) and len(path) == ranks and isinstance(path[0], str):
            path = path[rank]
        elif ranks_here > 1 or not isinstance(path, str):
            sources = find_files(path, data, "data.path") if isinstance(path, str) else []
            if len(sources) != ranks:
                raise UsageError(
                    f"each of the {ranks} participants needs its own data. Give data.path a list of {ranks} paths, a "
                    f"folder or glob of {ranks} files, or a path with {RANK_PLACEHOLDER} in it.",
                    "data.path",
                )
            path = remote.as_name(sources[rank].path)
    return dataclasses.replace(data, path=path, val_path=val_path)


def _fill_rank(paths: Any, rank: int) -> Any:
    if isinstance(paths, list):
        return [_fill_rank(path, rank) for path in paths]
    if isinstance(paths, dict):
        return {key: _fill_rank(path, rank) for key, path in paths.items()}
    return paths.replace(RANK_PLACEHOLDER, str(rank)) if isinstance(paths, str) else paths


def _is_there(index: Path) -> bool:
    """A URL that was signed for one file gives no access to the files beside it."""
    if isinstance(index, remote.RemotePath) and index.query:
        with suppress(UsageError):
            return index.is_file()
        return False
    return index.is_file()


def _real_path(path: Path) -> str:
    return path.url if isinstance(path, remote.RemotePath) else os.path.realpath(path)


def _without_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def _format_by_name(path: Path) -> str | None:
    path = _without_compression(path)
    if path.suffix[1:].isdigit() and FORMATS.get(path.with_suffix("").suffix.lower()) == "jsonl":  # as in a.jsonl.1
        return "jsonl"
    return FORMATS.get(path.suffix.lower())


def _detect_format(path: Path, data: DataArgs) -> str:
    if _without_compression(path).suffix.lower() in _ARCHIVES:
        raise UsageError(f"{path} is an archive. Unpack it, and name the files or their folder.")
    if data.format != "auto":
        return data.format
    if _reads_token_files(data) and listing.is_token_file(path):
        return "tokens"
    if _without_compression(path).suffix.lower() in _UNSUPPORTED_TABLES:
        raise UsageError(f"{path} is a table in an unsupported format. Save it as CSV, JSONL or Parquet.")
    return _format_by_name(path) or "text"


def _walk(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each visible directory with its visible files. Follows links, but enters no directory twice."""
    seen = set(root.resolve().parents)  # a link to a parent is a cycle too
    for parent, subdirectories, names in os.walk(root, followlinks=True):
        directory = Path(parent)
        if directory.resolve() in seen:
            console.warn(f"skipped {directory}: through a symbolic link, it repeats files that are already listed.")
            subdirectories.clear()
            continue
        seen.add(directory.resolve())
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield directory, [directory / name for name in names if not name.startswith(".")]


def _glob(pattern: Path) -> Iterator[Path]:
    """Expands `**` with `_walk`, because the glob module follows link cycles."""
    if "**" not in pattern.parts:
        yield from map(Path, glob.glob(str(pattern), recursive=True))
        return
    index = pattern.parts.index("**")
    rest = pattern.parts[index + 1 :]
    for root in filter(Path.is_dir, _glob(Path(*pattern.parts[:index]))):
        for directory, files in _walk(root):
            yield from _glob(Path(glob.escape(str(directory)), *rest)) if rest else [directory, *files]


def _deduplicate(paths: list[Path], option: str) -> list[Path]:
    """Keeps the first path to each file. Otherwise a copy of the validation split would be trained on."""
    paths = list(dict.fromkeys(paths))
    first_paths: dict[str, Path] = {}
    repeats = [path for path in paths if first_paths.setdefault(_real_path(path), path) != path]
    if not repeats:
        return paths
    problem = f"{option} lists {console.plural(len(repeats), 'file')} again under another path, such as {repeats[0]}"
    console.warn(f"{problem}. Each file is read once.")
    return list(first_paths.values())


def _select_files(paths: list[Path], data_format: str) -> list[Path]:
    """Which of a directory's files are data. JSONL, Parquet and text come first, as a table often describes them."""
    without_docs = [path for path in paths if path.stem.lower() not in _DOCUMENTATION_NAMES]
    if data_format != "auto":
        if data_format != "text":
            paths = [path for path in paths if path.name.lower() not in _DOCUMENTATION_NAMES]
        return _with_format(paths, None, data_format)
    records = _with_format(paths, "jsonl", "parquet")
    tables = _with_format(paths, "json", "csv", "tsv")
    texts = _with_format(without_docs if records or tables else paths, "text")
    return sorted(records + texts) or tables


def _with_format(paths: list[Path], *formats: str | None) -> list[Path]:
    return [path for path in paths if _format_by_name(path) in formats]


def _displaced_tables(visible: list[Path], selected: list[Path]) -> list[Path]:
    """The tables that lose to a directory's text files although they may be data, not metadata."""
    tables = _with_format(visible, "json", "csv", "tsv")
    if not tables or _with_format(selected, "text") != selected:
        return []
    text_sizes = {_without_compression(path): _size(path) for path in selected}
    total_text_size = sum(text_sizes.values())
    text_sizes |= {path.with_suffix(""): size for path, size in text_sizes.items()}  # a.json or a.txt.json
    splits, others = [], []
    for table in tables:
        stem = _without_compression(table).with_suffix("")
        if _METADATA_NAME.fullmatch(stem.name.lower()):
            continue
        if _SPLIT_WORDS.intersection(re.findall("[a-z]+", stem.name.lower())):
            splits.append(table)
        elif _size(table) > _MAX_SIDECAR_RATIO * text_sizes.get(stem, 0):
            others.append(table)
    if sum(map(_size, others)) <= _MAX_METADATA_SHARE * total_text_size:
        return splits
    return splits + others


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0  # a broken link is reported if it is read
