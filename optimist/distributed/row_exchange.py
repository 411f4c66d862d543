"""Brings matrices whose rows FSDP has divided to the ranks that work on them, and back, in one call each way.

`by_rank` has the parameters that each rank works on.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from args import ceil_div

ByParameter = dict[Tensor, list[Tensor]]


def rows_to_owners(
    by_rank: list[list[Tensor]], tensors: ByParameter, full_shape: Callable[[Tensor], torch.Size], group: Any
) -> ByParameter:
    own = by_rank[dist.get_rank(group)]
    full = {param: [each.new_empty(full_shape(param)) for each in tensors[param]] for param in own}
    sent = [[each for param in params for each in tensors[param]] for params in by_rank]
    _exchange(sent, _rows_by_rank(full, len(by_rank)), group)
    return full


def rows_from_owners(by_rank: list[list[Tensor]], results: ByParameter, like: ByParameter, group: Any) -> ByParameter:
    parts = {param: [each.new_empty(each.shape) for each in like[param]] for param in like}
    received = [[each for param in params for each in parts[param]] for params in by_rank]
    _exchange(_rows_by_rank(results, len(by_rank)), received, group)
    return parts


def _rows_by_rank(full: ByParameter, ranks: int) -> list[list[Tensor]]:
    """Views. The last ranks may have fewer rows, or none."""
    tensors = [(tensor, ceil_div(len(tensor), ranks)) for own in full.values() for tensor in own]
    return [[tensor[rank * rows : (rank + 1) * rows] for tensor, rows in tensors] for rank in range(ranks)]


def _exchange(sent: list[list[Tensor]], received: list[list[Tensor]], group: Any) -> None:
    sent_sizes, received_sizes = ([sum(map(Tensor.numel, own)) for own in each] for each in (sent, received))
    sources, targets = (list(itertools.chain(*each)) for each in (sent, received))
    like = (sources or targets)[0]
    outgoing = torch.cat([like.new_empty(0), *(each.flatten() for each in sources)])
    incoming = like.new_empty(sum(received_sizes))
    dist.all_to_all_single(incoming, outgoing, received_sizes, sent_sizes, group)
    parts = incoming.split([each.numel() for each in targets]) if targets else ()
    for target, values in zip(targets, parts, strict=True):
        target.copy_(values.view_as(target))
