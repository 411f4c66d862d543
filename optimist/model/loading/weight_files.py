"""Writes a model's weights as they come, in memory that does not grow with their number."""

import json
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from optimist.checkpoint.format import save_tensors
from optimist.model.loading.mapped import SMALLEST_TO_DROP, MappedPages, bytes_of, on_disk
from optimist.utils import files

SHARD_BYTES = 5 * 10**9
_SAFETENSORS_TYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_SAFETENSORS_TYPES |= {torch.int64: "I64", torch.int32: "I32", torch.uint8: "U8", torch.bool: "BOOL"}


def save_for_torch(tensors: dict[str, Tensor], path: Path) -> None:
    """`tensors` are mapped from files, unless they are small."""
    pages = MappedPages(tensors.values())
    save_tensors(tensors, path, lambda file: _DroppingPages(file, pages))


def save_for_transformers(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """As model.safetensors, or as shards with their index."""
    shards: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    size = total = 0

    def finish_shard() -> None:
        _write_safetensors(shard, folder / f"shard-{len(shards)}")
        shards.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            finish_shard()
            size = 0
        shard[name] = on_disk(tensor, folder)  # a file's header needs all its tensors' sizes
        size, total = size + tensor.nbytes, total + tensor.nbytes
    finish_shard()
    places: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        (folder / f"shard-{index}").rename(folder / file)
        places |= dict.fromkeys(names, file)
    if shards[1:]:
        files.write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places}
        )


def _write_safetensors(tensors: dict[str, Tensor], path: Path) -> None:
    """The library's writer would have all of them in memory at once. The widest types come first, to stay aligned."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    names, offset = sorted(tensors, key=lambda name: -tensors[name].itemsize), 0
    for name, tensor in zip(names, map(tensors.__getitem__, names), strict=True):
        place = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _SAFETENSORS_TYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": place}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            file.write(bytes_of(tensors[name]))
            tensors[name] = torch.empty(0)  # which unmaps it, and frees its place on the disk


class _DroppingPages:
    """A file that is written from mapped tensors."""

    def __init__(self, file: IO[bytes], pages: MappedPages) -> None:
        self.file, self.pages, self.unreleased = file, pages, 0
        self.flush = file.flush

    def write(self, content: bytes) -> int:
        written = self.file.write(content)
        self.unreleased += written
        if self.unreleased > SMALLEST_TO_DROP:
            self.pages.drop()
            self.unreleased = 0
        return written
