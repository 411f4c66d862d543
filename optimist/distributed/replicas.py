"""Under DDP every rank has the same updates, so each needs to orthogonalize or precondition only some of them."""

from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from optim.bundles import bundles, joined, write_back
from optim.shards import Unsharded


class Replicas(Unsharded):
    def own_part(self, params: Iterable[Tensor]) -> list[Tensor]:
        params = list(params)
        owners = assign_owners({param: param.shape for param in params}, dist.get_world_size())
        return [param for param in params if owners[param] == dist.get_rank()] if params[1:] else params

    def share(self, tensors: Mapping[Tensor, list[Tensor]], dtype: torch.dtype | None = None) -> None:
        if len(tensors) > 1:
            owners = assign_owners({param: param.shape for param in tensors}, dist.get_world_size())
            broadcast_from_owners(tensors, owners, dtype=dtype)


def assign_owners(shapes: Mapping[Tensor, torch.Size], ranks: int) -> dict[Tensor, int]:
    """From the costliest matrix on, each goes to the rank with the least work so far."""
    costs = {param: shape.numel() * min(shape[-2:], default=1) for param, shape in shapes.items()}
    loads, owners = [0] * ranks, {}
    for param in sorted(costs, key=lambda param: -costs[param]):
        owners[param] = loads.index(min(loads))
        loads[owners[param]] += costs[param]
    return owners


def broadcast_from_owners(
    tensors: Mapping[Tensor, list[Tensor]],
    owners: Mapping[Tensor, int],
    group: dist.ProcessGroup | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """In place, with small tensors in batches. They travel as `dtype`."""
    sources = {tensor: owners[param] for param, own in tensors.items() for tensor in own}
    for bundle in bundles(sources, sources.__getitem__):
        whole = joined(bundle, flat=False)
        sent = whole.to(dtype or whole.dtype).contiguous()
        dist.broadcast(sent, group=group, group_src=sources[bundle[0]])
        write_back(whole.copy_(sent), bundle)
