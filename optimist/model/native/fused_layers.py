"""Gives litgpt's layers the operations of `optimist.kernels.fused`. Their parameters stay as they are."""

from typing import Any

import litgpt.model
from torch import Tensor, nn

from optimist.kernels import fused
from optimist.model.native.attention import Attention


class FusedRMSNorm(litgpt.model.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return fused.rms_norm(x, 1 + self.weight if self.add_unit_offset else self.weight, self.eps)


class FusedMLP(litgpt.model.LLaMAMLP):
    def forward(self, x: Tensor) -> Tensor:
        return self.proj(fused.swiglu(self.fc_1(x), self.fc_2(x)))


class FusedAttention(Attention):
    def heads(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        if self.config.norm_qk:
            q, k, v = super().heads(x, cos, sin)
            return q, k, v.contiguous()  # a view would keep the unrotated queries and keys in memory
        heads = self.qkv(x).unflatten(-1, (-1, self.config.head_size))
        counts = (self.config.n_head, self.config.n_query_groups, self.config.n_query_groups)
        parts = fused.split_and_rotate(heads, counts, cos[:, :, None], sin[:, :, None])
        return tuple(each.transpose(1, 2) for each in parts)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return fused.rotate(x, cos[:, :, None], sin[:, :, None]).transpose(1, 2)


def fuse_layers(model: nn.Module, config: Any) -> None:
    classes: dict[type, type] = {litgpt.model.RMSNorm: FusedRMSNorm, litgpt.model.LLaMAMLP: FusedMLP}
    if config.rope_n_elem and config.rope_n_elem % 2 == 0 and not config.rope_interleave:
        classes[Attention] = FusedAttention
    for module in model.modules():
        module.__class__ = classes.get(type(module), type(module))
