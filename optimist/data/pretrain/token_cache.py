"""The token cache. Each data file is tokenized once, into a shard that it may share with other small files."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import Timeout

from args import UsageError
from optimist.data.parallel import map_in_order
from optimist.data.pretrain import shard
from optimist.data.pretrain.concatenation import Concatenation, DocumentEnds
from optimist.data.pretrain.shard import OFFSET_DTYPE, DamagedShardError, Entry, Shard
from optimist.data.pretrain.token_batches import token_batches
from optimist.data.ranges import RangeReader
from optimist.data.sources import SourceFile
from optimist.data.tokenizer import Tokenizer
from optimist.errors import RunError
from optimist.migrations.token_cache import WholeCorpusCache, find_cache, has_markers
from optimist.utils import console, files

SHARD_SOURCE_BYTES = 1 << 24
SHARD_FILES = 4096
FEWEST_SHARDS_FOR_WORKERS = 6  # with fewer, the tokenizer's own threads use the cores better
DIGEST_TOKENS = 1 << 22


class ShardedCache:
    """A corpus's tokens, from whichever shards have its files. A damaged shard is rebuilt when it is read."""

    def __init__(self, sources: list[SourceFile], tokenizer: Tokenizer | None, cache: Path) -> None:
        self.sources = sources
        self.tokenizer = tokenizer
        self.reader = RangeReader()
        self.folder = cache / "shards" / (tokenizer.fingerprint if tokenizer else "ids")
        self.stamps = [source.stamp() for source in sources]
        self.keys = [files.fingerprint(stamp) for stamp in self.stamps]
        self._sources_by_key = dict(zip(self.keys, sources, strict=True))
        self.places = self._find_or_build()
        entries = [entry for _, entry in self.places]
        self.parts = Concatenation([entry.tokens for entry in entries])
        self.document_ends: Any = DocumentEnds(self.parts, [entry.documents for entry in entries], self._document_end)
        if not len(self.document_ends):
            raise UsageError(f"there is no text in {sources[0].path}{' or the other files' if sources[1:] else ''}.")
        self.max_token_id: int | None = max(entry.largest_id for entry in entries)
        hashes = [entry.sha256 for entry in entries if entry.tokens]
        self.fingerprint = files.fingerprint(hashes) if hashes[1:] else hashes[0][:24]

    def __len__(self) -> int:
        return len(self.parts)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.parts.read(start, stop, self._read_ids)

    @property
    def tokens(self) -> np.ndarray:
        return self.read(0, len(self))

    @cached_property
    def digest(self) -> str:
        """Of all its ids, however they are divided into files. For several files, it reads them all."""
        if len(self.places) == 1:
            return self.places[0][1].sha256
        digest = hashlib.sha256()
        for start in range(0, len(self), DIGEST_TOKENS):
            for piece in self.parts.pieces(start, min(len(self), start + DIGEST_TOKENS)):
                digest.update(self._read_ids(*piece).data)
        return digest.hexdigest()

    def all_document_ends(self) -> np.ndarray:
        counts = (entry.documents for _, entry in self.places)
        ends = [self.parts.starts[index] + self._ends(index, 0, count) for index, count in enumerate(counts) if count]
        return np.concatenate(ends)

    def _read_ids(self, index: int, start: int, stop: int) -> np.ndarray:
        dtype = self.places[index][0].dtype
        return np.frombuffer(self._read(index, start * dtype.itemsize, (stop - start) * dtype.itemsize), dtype)

    def _document_end(self, index: int, document: int) -> int:
        return int(self._ends(index, document, 1)[0])

    def _ends(self, index: int, first: int, count: int) -> np.ndarray:
        holder, entry = self.places[index]
        start = entry.tokens * holder.dtype.itemsize + first * OFFSET_DTYPE.itemsize
        return np.frombuffer(self._read(index, start, count * OFFSET_DTYPE.itemsize), OFFSET_DTYPE)

    def _read(self, index: int, start: int, size: int) -> bytes:
        """After a failure it first looks again, since another process may have rebuilt or pruned the shard."""
        for attempt in range(3):
            holder, entry = self.places[index]
            try:
                return holder.read(self.reader, entry.offset + start, size)
            except (DamagedShardError, FileNotFoundError) as error:
                if attempt:
                    _discard(holder.path, error)
            self.reader.close()
            before = self.places
            self.places = self._find_or_build()
            for source, (_, old), (_, new) in zip(self.sources, before, self.places, strict=True):
                if old.sha256 != new.sha256:
                    raise RunError(f"the cache of {source.path} cannot be rebuilt: the file has changed since.")
        raise RunError(f"the token cache in {self.folder} is damaged again after it was rebuilt. Check the disk.")

    def _find_or_build(self) -> list[tuple[Shard, Entry]]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            found: dict[str, tuple[Shard, Entry]] = {}
            seen: set[Path] = set()
            if self._look(found, seen):
                self._build_missing(found, seen)
        except OSError as error:
            raise files.cache_error(self.folder, error) from error
        places = [found[key] for key in self.keys]
        for path in {holder.path for holder, _ in places}:
            files.mark_as_used(path)
        return places

    def _look(self, found: dict[str, tuple[Shard, Entry]], seen: set[Path]) -> bool:
        """Adds the shards that it has not seen yet. Returns whether a file is still in none."""
        wanted = self._sources_by_key.keys()
        for path in sorted(set(self.folder.glob(f"*{shard.SUFFIX}")) - seen):
            try:
                holder = Shard(path)
                entries = [entry for entry in holder.entries if entry.key in wanted]
                if self.tokenizer and not holder.reads_markers:
                    entries = [entry for entry in entries if not self._has_markers(path, entry.key, self.tokenizer)]
                found |= {entry.key: (holder, entry) for entry in entries}
                seen.add(path)
            except DamagedShardError as error:
                _discard(path, error)
            except FileNotFoundError:
                continue
        return len(found) < len(wanted)

    def _has_markers(self, path: Path, key: str, tokenizer: Tokenizer) -> bool:
        return has_markers(self._sources_by_key[key], tokenizer, path)

    def _build_missing(self, found: dict[str, tuple[Shard, Entry]], seen: set[Path]) -> None:
        """Processes share the work: each takes the shards that no other has begun, and then waits for the rest."""
        rank, ranks = _share_of_job()
        for waits in (False, True):
            missing = ([index for index in group if self.keys[index] not in found] for group in self._groups())
            groups = [group for group in missing if group]
            first = len(groups) * rank // ranks
            self._build_groups(groups[first:] + groups[:first], waits)
            if not self._look(found, seen):
                return
        raise RunError(f"the token cache in {self.folder} lost shards while it was built. Is it being pruned?")

    def _groups(self) -> Iterator[list[int]]:
        group: list[int] = []
        size = 0
        for index, stamp in enumerate(self.stamps):
            if group and (size + _size(stamp) > SHARD_SOURCE_BYTES or len(group) == SHARD_FILES):
                yield group
                group, size = [], 0
            group.append(index)
            size += _size(stamp)
        yield group

    def _build_groups(self, groups: list[list[int]], waits: bool) -> None:
        sizes = [sum(_size(self.stamps[index]) for index in group) for group in groups]
        done = 0
        with console.ProgressBar("Tokenizing", sum(sizes), as_percentage=True) as bar:

            def build_here(group: list[int]) -> None:
                self._build(group, waits, lambda position: bar.show(done + position))

            built: Iterator[None] = map(build_here, groups)
            if len(groups) >= FEWEST_SHARDS_FOR_WORKERS:
                built = map_in_order(lambda group: self._build(group, waits, lambda _: None), groups, len(groups))
            for _, size in zip(built, sizes, strict=True):
                done += size
                bar.show(done)

    def _build(self, group: list[int], waits: bool, on_position: Callable[[int], None]) -> None:
        path = self.folder / (files.fingerprint(["markers", *(self.keys[index] for index in group)]) + shard.SUFFIX)
        dtype = np.dtype("<u2" if self.tokenizer and self.tokenizer.vocab_size <= 1 << 16 else "<u4")
        with suppress(Timeout), files.locked(path.with_name(f".{path.name}.lock"), math.inf if waits else 0):
            if path.exists():
                return
            with shard.writing_shard(path, dtype) as writer:
                before = 0
                for index in group:
                    batches = token_batches(self.sources[index], self.tokenizer, lambda at: on_position(before + at))  # noqa: B023
                    writer.add(self.keys[index], self.stamps[index], batches)
                    before += _size(self.stamps[index])


TokenCache = ShardedCache | WholeCorpusCache


def tokenize(sources: list[SourceFile], tokenizer: Tokenizer | None, cache: Path) -> TokenCache:
    """Tokenizes the files that are not cached yet. Without a tokenizer, their records hold the ids."""
    if tokenizer:
        stored = find_cache(cache, tokenizer.fingerprint, tokenizer.eos_id, (source.stamp() for source in sources))
        if stored and not any(has_markers(source, tokenizer, stored.folder) for source in sources):
            files.mark_as_used(stored.folder)
            return stored
    return ShardedCache(sources, tokenizer, cache)


def _discard(path: Path, error: Exception) -> None:
    if isinstance(error, DamagedShardError):
        console.warn(f"the token cache's shard {path} is damaged, and is rebuilt: {error}.")
    path.unlink(missing_ok=True)


def _size(stamp: list[Any]) -> int:
    return stamp[1]


def _share_of_job() -> tuple[int, int]:
    """This process's rank under torchrun or srun, and their number. Each starts at another part of the corpus."""
    rank, ranks = ("RANK", "WORLD_SIZE") if "RANK" in os.environ else ("SLURM_PROCID", "SLURM_NTASKS")
    return int(os.environ.get(rank, 0)), max(1, int(os.environ.get(ranks, 1)))
