"""The two things that a learner needs of a whole tensor, where its parameters may be shards."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor


class Unsharded:
    """Every parameter is whole. A trainer that shards sets `optimizer.shards` to its own version of this."""

    are_whole = True

    def norm(self, tensors: dict[Tensor, Tensor]) -> float:
        """The l2 norm over the whole model of tensors that are laid out like their parameters."""
        if not tensors:
            return 0.0
        return torch.stack(tensor_norms(list(tensors.values()))).norm().item()

    def map_whole(
        self, function: Callable[[Tensor, Tensor], Tensor], tensors: dict[Tensor, Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each parameter, and its part of `function(parameter, whole tensor)`."""
        return ((param, function(param, tensor)) for param, tensor in tensors.items())


def tensor_norms(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    wide = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return torch._foreach_norm(tensors, 2, dtype=wide)
