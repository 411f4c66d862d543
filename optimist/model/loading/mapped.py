"""Keeps a model that is larger than memory in files, and its pages out of this process's memory."""

import bisect
import ctypes
import mmap
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import psutil
import torch
from torch import Tensor

SMALLEST_TENSOR_ON_DISK = 1 << 18  # bytes
SMALLEST_TO_DROP = 1 << 25  # bytes in all. Finding the mappings takes as long as reading that


def on_disk(tensor: Tensor, scratch: Path) -> Tensor:
    """A large tensor's copy in a temporary memory-mapped file."""
    if tensor.nbytes < max(1, SMALLEST_TENSOR_ON_DISK):
        return tensor
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=scratch) as file:  # the mapping outlives the name
        file.write(bytes_of(tensor))
        file.flush()
        return torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def is_computed(tensor: Tensor) -> bool:
    """As opposed to mapped from a file, whose storage cannot grow."""
    return tensor.untyped_storage().resizable()


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data


class MappedPages:
    """Those of some tensors that are mapped from files. Nothing may change such a tensor in place afterwards.

    A page that has been read counts as the process's memory until the system needs it. Dropping it costs nothing but a
    page fault if it is read again. Only Linux says which memory is a file's, so elsewhere this does nothing.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._storages = [tensor.untyped_storage() for tensor in tensors]  # which keeps the addresses theirs
        self._ranges: dict[int, tuple[int, int]] = {}
        if sys.platform != "linux" or sum(storage.nbytes() for storage in self._storages) < SMALLEST_TO_DROP:
            return
        # A private page that was written to is anonymous, and dropping it would undo that.
        maps = [
            each for each in psutil.Process().memory_maps(grouped=False) if each.path[0] == "/" and not each.anonymous
        ]
        bounds = sorted(tuple(int(address, 16) for address in each.addr.split("-")) for each in maps)
        for storage in self._storages:
            start, stop = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
            index = bisect.bisect_right(bounds, start, key=lambda bound: bound[0]) - 1
            if index >= 0 and start < stop <= bounds[index][1]:
                low, high = self._ranges.get(index, (start, stop))
                self._ranges[index] = min(low, start - start % mmap.PAGESIZE), max(high, stop)

    def drop(self) -> None:
        if not self._ranges:
            return
        libc = ctypes.CDLL(None)
        for start, stop in self._ranges.values():
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
        if hasattr(libc, "malloc_trim"):  # glibc's heap would keep the holes that each layer's copies leave
            libc.malloc_trim(0)
