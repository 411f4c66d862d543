"""The full model on every rank: DDP, or a single device."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, nn

from optimist.causal_lm import CausalLM
from optimist.distributed.collectives import sync_errors
from optimist.distributed.strategy import Strategy


class DataParallel(Strategy):
    """Every rank holds the full model, and the gradients are averaged once per step.

    Attributes:
        ddp: After `setup`, torch's `DistributedDataParallel`, or None on a single device.
    """

    def setup(self, model: CausalLM, initialize: bool) -> dict[str, nn.Parameter]:
        with sync_errors(self.fabric):
            self._load_unsharded(model, initialize)
        if model.find_unused_parameters and isinstance(self.fabric.strategy, DDPStrategy):
            self.fabric.strategy._ddp_kwargs["find_unused_parameters"] = True
        self._wrapped: Any = self.fabric.setup_module(model)
        ddp: Any = self._wrapped._forward_module if self.fabric.world_size > 1 else None
        self.ddp = ddp
        # DDP regroups its buckets after one backward pass, which changes how sums of three or more round.
        # Without a warmup pass, the first step after resuming would differ from that step in an uninterrupted run.
        self.needs_warmup_pass = self.dims.copies > 2
        divisor = self.args.gradient_predivide
        if ddp is not None and divisor:

            def divide_and_sum(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
                work = dist.all_reduce(bucket.buffer().div_(divisor), async_op=True)
                return work.get_future().then(lambda done: done.value()[0])

            ddp.register_comm_hook(None, divide_and_sum)
            self._reduction_gain = self.dims.copies / divisor
        return dict(model.named_parameters())

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        return self.fabric.no_backward_sync(self._wrapped, enabled=not is_last)

    def _call_model(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._wrapped(*args, **kwargs)
