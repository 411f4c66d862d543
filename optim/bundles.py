"""Groups small tensors into buckets that share one kernel launch, which would otherwise dominate their step."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

import torch
from torch import Tensor

# A bucket is copied into one tensor and back. On a CPU that is only worthwhile while it fits in the cache.
ELEMENTS_IN_A_BUNDLE = {"cpu": 1 << 16, "cuda": 1 << 24}
FEWEST_IN_A_FULL_BUNDLE = 4


def bundles(
    tensors: Iterable[Tensor], key: Callable[[Tensor], Hashable], elements: int | None = None
) -> Iterator[list[Tensor]]:
    """Yields buckets of tensors with the same key, dtype and device, of up to `elements`. Large tensors go alone."""
    groups: dict[Hashable, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        groups[key(tensor), tensor.dtype, tensor.device].append(tensor)
    for members in groups.values():
        capacity = ELEMENTS_IN_A_BUNDLE.get(members[0].device.type, 0) if elements is None else elements
        bucket: list[Tensor] = []
        size = 0
        for tensor in members:
            if tensor.numel() * FEWEST_IN_A_FULL_BUNDLE >= capacity:
                yield [tensor]
                continue
            if size + tensor.numel() > capacity:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.numel()
        if bucket:
            yield bucket


def joined(tensors: list[Tensor], flat: bool) -> Tensor:
    """Concatenates several tensors into a flat copy. A single tensor is returned as a view, flattened if `flat`."""
    whole = torch._utils._flatten_dense_tensors(tensors) if flat or len(tensors) > 1 else tensors[0]
    return whole.detach()  # otherwise torch.compile specializes on the shape of the view's base


def parts(whole: Tensor, like: list[Tensor]) -> list[Tensor]:
    if len(like) == 1:
        return [whole.view(like[0].shape)]
    pieces = whole.split([tensor.numel() for tensor in like])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]


def write_back(whole: Tensor, tensors: list[Tensor]) -> None:
    """Copies the result of `joined` back into its tensors, after it has been modified in place."""
    if len(tensors) > 1:
        torch._foreach_copy_(tensors, parts(whole, tensors))
