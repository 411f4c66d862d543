"""Reads and writes tensors with torch's distributed checkpoint, without running code from the files."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from args import UsageError

INDEX_FILE = ".metadata"
WEIGHTS_PREFIX = "model/"


def is_sharded(folder: Path) -> bool:
    return (folder / INDEX_FILE).is_file()


def write_shards(folder: Path, tensors: dict[str, Tensor], group: Any) -> list[Path]:
    """Every rank calls it, and gets the paths of its own files. If one rank fails, all raise."""
    # Copying ahead opens a context on the thread's current GPU. In a new thread that is GPU 0, for every rank.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    try:
        dcp.save(tensors, storage_writer=writer, process_group=group)
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise OSError(f"cannot save {folder}: {cause}. Earlier checkpoints are untouched.") from error
    rank = torch.distributed.get_rank()
    return [*folder.glob(f"__{rank}_*.distcp"), *([folder / INDEX_FILE] if rank == 0 else [])]


class ShardFiles:
    """Each rank reads what it needs by itself, whatever topology wrote it."""

    def __init__(self, folder: Path) -> None:
        self.reader = _Reader(folder)
        entries = self.reader.index.state_dict_metadata
        self.entries = {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}

    def read_into(self, key: str, target: Tensor) -> Tensor:
        """`target` is a full tensor or a DTensor."""
        with warnings.catch_warnings(action="ignore"):  # that it reads without the other ranks, which is intended
            try:
                dcp.load({key: target}, storage_reader=self.reader, no_dist=True)
            except CheckpointException as error:
                raise UsageError(f"cannot read {key} in {self.reader.path}: {error.failures[0][0]}") from error
        return target

    def read(self, key: str) -> Tensor:
        return self.read_into(key, torch.empty(self.entries[key].size, dtype=self.entries[key].properties.dtype))

    def weight_shapes(self) -> dict[str, torch.Size]:
        keys = (key for key in self.entries if key.startswith(WEIGHTS_PREFIX))
        return {key.removeprefix(WEIGHTS_PREFIX): self.entries[key].size for key in keys}

    def weight(self, name: str) -> Tensor:
        return self.read(WEIGHTS_PREFIX + name)


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            with (folder / INDEX_FILE).open("rb") as file:
                self.index: Metadata = _IndexUnpickler(file).load()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise UsageError(f"cannot read {folder / INDEX_FILE}: {error}") from error

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.index


class _IndexUnpickler(pickle.Unpickler):
    """torch pickles its index. This admits the plain records that one is made of, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        records = {
            "torch.distributed.checkpoint.metadata": (
                *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
                *("TensorStorageMetadata", "ChunkStorageMetadata"),
            ),
            "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
            "torch.serialization": ("_get_layout",),
            "torch": ("Size",),
            "pathlib": ("PosixPath", "WindowsPath"),
            "pathlib._local": ("PosixPath", "WindowsPath"),
        }
        if name in records.get(module, ()) or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, and loading that would run code")
