"""Writes a state dict that `torch.load` reads, one tensor at a time. `torch.save` needs all of them in memory."""

import io
import pickle
import sys
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_STORAGES = {
    torch.float64: torch.DoubleStorage,
    torch.float32: torch.FloatStorage,
    torch.float16: torch.HalfStorage,
    torch.bfloat16: torch.BFloat16Storage,
    torch.int64: torch.LongStorage,
    torch.int32: torch.IntStorage,
    torch.int16: torch.ShortStorage,
    torch.int8: torch.CharStorage,
    torch.uint8: torch.ByteStorage,
    torch.bool: torch.BoolStorage,
    torch.complex64: torch.ComplexFloatStorage,
}


class _Record(NamedTuple):
    """A storage that is in the archive already."""

    key: str
    like: Tensor


class _Stored:
    def __init__(self, record: _Record) -> None:
        self.record = record

    def __reduce__(self) -> tuple[Any, ...]:
        like = self.record.like
        return torch._utils._rebuild_tensor_v2, (self.record, 0, tuple(like.shape), like.stride(), False, OrderedDict())


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, _Record):
            return "storage", _STORAGES[value.like.dtype], value.key, "cpu", value.like.numel()
        return None


def stream_state_dict(tensors: Iterable[tuple[str, Tensor]], path: Path) -> None:
    """The tensors are contiguous, on the CPU, and fill their storages."""
    stored: dict[str, _Stored] = {}
    index = io.BytesIO()
    try:
        archive: Any = torch.PyTorchFileWriter(str(path))  # whose type stubs are outdated
        for name, tensor in tensors:
            record = _Record(str(len(stored)), tensor.to("meta"))
            archive.write_record(f"data/{record.key}", tensor.untyped_storage(), tensor.nbytes)
            stored[name] = _Stored(record)
            del tensor  # before the next is read
        _Pickler(index, protocol=2).dump(stored)
        archive.write_record("data.pkl", index.getvalue(), index.tell())
        archive.write_record("byteorder", sys.byteorder, len(sys.byteorder))
        archive.write_end_of_file()
    except RuntimeError as error:  # a full disk
        raise OSError(f"cannot write {path}: {error}") from error
