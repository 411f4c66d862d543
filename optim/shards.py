"""The operations for which an optimizer needs full tensors, when its parameters may be shards."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor


class Unsharded:
    """The default, for full parameters. A trainer that shards them sets `optimizer.shards` to a subclass."""

    are_whole = True

    def norm(self, tensors: dict[Tensor, Tensor]) -> float:
        """The global L2 norm of tensors that are sharded like their parameters."""
        if not tensors:
            return 0.0
        return torch.stack(tensor_norms(list(tensors.values()))).norm().item()

    def full_shape(self, param: Tensor) -> torch.Size:
        return param.shape

    def own_part(self, params: Iterable[Tensor]) -> list[Tensor]:
        """Those that this rank works on, where several ranks hold them in full. `share` then completes the others."""
        return list(params)

    def share(self, tensors: Mapping[Tensor, list[Tensor]], dtype: torch.dtype | None = None) -> None:
        """Overwrites each parameter's tensors with those of the rank that worked on it. They travel as `dtype`."""

    def map_whole(
        self, function: Callable[[Tensor, Tensor], Tensor], tensors: dict[Tensor, Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each parameter, and its shard of `function(parameter, full tensor)`."""
        inputs = {param: [tensor] for param, tensor in tensors.items()}
        results = self.map_several(lambda param, full: [function(param, full)], inputs, 1, {})
        return ((param, result) for param, (result,) in results)

    def map_several(
        self,
        function: Callable[..., list[Tensor]],
        tensors: dict[Tensor, list[Tensor]],
        outputs: int,
        replicated: dict[Tensor, list[Tensor]],
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """`map_whole` for a function with several inputs and `outputs` results.

        It may change a parameter's `replicated` tensors in place. Every rank has those in full, and gets the change.
        """
        return ((param, function(param, *inputs)) for param, inputs in tensors.items())


def tensor_norms(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    wide = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return torch._foreach_norm(tensors, 2, dtype=wide)
