"""Tells which of some files hold token ids, and which index belongs to each. It imports nothing heavy."""

import json
from collections.abc import Callable
from pathlib import Path

from args import UsageError

SUFFIXES = (".bin", ".npy", ".ds")
_INDEX_SUFFIXES = (".idx", ".ds.index", ".ds.metadata", ".ds.loss")
_LITDATA_INDEX = "index.json"


def is_token_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def is_index(path: Path) -> bool:
    return path.name.endswith(_INDEX_SUFFIXES)


def tokens_of_index(path: Path) -> Path:
    suffix = next(suffix for suffix in _INDEX_SUFFIXES if path.name.endswith(suffix))
    return path.with_name(path.name.removesuffix(suffix) + (".bin" if suffix == ".idx" else ".ds"))


def with_indexes(paths: list[Path], exists: Callable[[Path], bool]) -> dict[Path, Path | None]:
    """Each token file, and its index if it has one. litdata's chunks come in the order of theirs."""
    found: dict[Path, Path | None] = {}
    chunk_orders: dict[Path, dict[str, int]] = {}
    for path in paths:
        index = path.with_suffix(".idx") if path.suffix == ".bin" else path.with_name(f"{path.name}.index")
        if path.name.startswith("chunk-") and path.parent not in chunk_orders:
            listing = path.with_name(_LITDATA_INDEX)
            chunk_orders[path.parent] = _chunk_order(listing, exists) if exists(listing) else {}
        if path.name in chunk_orders.get(path.parent, ()):
            found[path] = path.with_name(_LITDATA_INDEX)
        elif chunk_orders.get(path.parent) and path.name.startswith("chunk-"):
            raise UsageError(f"{path} is not among the chunks that the {_LITDATA_INDEX} beside it lists.")
        else:
            found[path] = index if path.suffix != ".npy" and exists(index) else None
    if not any(chunk_orders.values()):
        return found
    first = {path.parent: place for place, path in reversed(list(enumerate(paths)))}
    order = sorted(paths, key=lambda path: (first[path.parent], chunk_orders.get(path.parent, {}).get(path.name, 0)))
    return {path: found[path] for path in order}


def _chunk_order(index: Path, exists: Callable[[Path], bool]) -> dict[str, int]:
    try:
        names = [chunk["filename"] for chunk in json.loads(index.read_bytes())["chunks"]]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{index} is damaged, or not litdata's: {error!r}") from error
    missing = next((name for name in names if not exists(index.with_name(name))), None)
    if missing:
        raise UsageError(f"{index} lists {missing}, which is missing.")
    return {name: place for place, name in enumerate(names)}
