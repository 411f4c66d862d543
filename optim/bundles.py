"""Lets small tensors share a kernel. A GPU steps millions of elements in the time that Python takes to launch one."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

import torch
from torch import Tensor

# A bundle is copied together and apart again. On a CPU that pays only while it stays in the cache.
ELEMENTS_IN_A_BUNDLE = {"cpu": 1 << 16, "cuda": 1 << 24}
FEWEST_IN_A_FULL_BUNDLE = 4


def bundles(
    tensors: Iterable[Tensor], key: Callable[[Tensor], Hashable], elements: int | None = None
) -> Iterator[list[Tensor]]:
    """Lists of tensors with one key, dtype and device, and at most `elements` together. A large one goes alone."""
    alike: dict[Hashable, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        alike[key(tensor), tensor.dtype, tensor.device].append(tensor)
    for members in alike.values():
        most = ELEMENTS_IN_A_BUNDLE.get(members[0].device.type, 0) if elements is None else elements
        bundle: list[Tensor] = []
        size = 0
        for tensor in members:
            if tensor.numel() * FEWEST_IN_A_FULL_BUNDLE >= most:
                yield [tensor]
                continue
            if size + tensor.numel() > most:
                yield bundle
                bundle, size = [], 0
            bundle.append(tensor)
            size += tensor.numel()
        if bundle:
            yield bundle


def joined(tensors: list[Tensor], flat: bool) -> Tensor:
    """Several tensors copied end to end, or a view of a single one."""
    whole = torch._utils._flatten_dense_tensors(tensors) if flat or len(tensors) > 1 else tensors[0]
    return whole.detach()  # or the compiler would specialise on the shape of the view's base


def parts(whole: Tensor, like: list[Tensor]) -> list[Tensor]:
    if len(like) == 1:
        return [whole.view(like[0].shape)]
    pieces = whole.split([tensor.numel() for tensor in like])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]


def write_back(whole: Tensor, tensors: list[Tensor]) -> None:
    """Undoes `joined`, after the result has been changed in place."""
    if len(tensors) > 1:
        torch._foreach_copy_(tensors, parts(whole, tensors))
