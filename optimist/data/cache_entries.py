"""Lists and prunes the cache directory."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from optimist.data.pretrain import shard
from optimist.data.pretrain.shard import DamagedShardError, Shard
from optimist.utils import files, urls

FOLDER_KINDS = ("tokens", "examples", "splits", "tokenizers", "models", "rows")
DAYS_FOR_AN_UNFINISHED_SHARD = 1


class CacheEntry(NamedTuple):
    kind: str
    path: Path
    size: int
    unused_days: float
    content: str = ""
    is_useless: bool = False
    """Whether no run can use it any more."""

    def remove(self) -> None:
        if self.path.is_dir():
            files.remove_folder(self.path)
        else:
            self.path.unlink(missing_ok=True)
        self.path.with_name(f".{self.path.name}.lock").unlink(missing_ok=True)


def cache_entries(cache: Path) -> Iterator[CacheEntry]:
    """Only what Optimist names as its own is listed, so a mistaken directory loses nothing."""
    for path in sorted(cache.glob(f"shards/*/*{shard.SUFFIX}")):
        yield CacheEntry("shards", path, path.stat().st_size, _unused_days(path), *_describe_shard(path))
    for path in sorted(cache.glob(f"shards/*/.*{shard.SUFFIX}.*.partial")):
        days = _unused_days(path)
        yield CacheEntry("shards", path, path.stat().st_size, days, "unfinished", days > DAYS_FOR_AN_UNFINISHED_SHARD)
    for kind in FOLDER_KINDS:
        for path in filter(Path.is_dir, sorted(cache.glob(f"{kind}/*{'[0-9a-f]' * 24}"))):
            size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
            yield CacheEntry(kind, path, size, _unused_days(path))


def _describe_shard(path: Path) -> tuple[str, bool]:
    try:
        entries = Shard(path).entries
    except DamagedShardError:
        return "damaged", True
    content = f"{entries[0].stamp[0]}{f' and {len(entries) - 1:,} more' if entries[1:] else ''}"
    is_outdated = all(_has_changed(entry.stamp) for entry in entries)
    return content + (", changed since" if is_outdated else ""), is_outdated


def _has_changed(stamp: list) -> bool:
    """A file that cannot be seen from here may be on another node, so that does not count."""
    path = Path(stamp[0])
    return not urls.is_url(stamp[0]) and path.exists() and files.stamp(path) != stamp[:4]


def _unused_days(path: Path) -> float:
    return max(0.0, time.time() - path.stat().st_mtime) / 86400
