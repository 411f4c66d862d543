"""Gives litgpt's layers the operations of `optimist.kernels.fused`. Their parameters stay as they are."""

from typing import Any

import litgpt.model
from torch import Tensor, nn

from optimist.kernels import fused
from optimist.model.attention import attend
from optimist.model.native.attention import Attention
from optimist.model.packing import Packing


class FusedRMSNorm(litgpt.model.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return fused.rms_norm(x, 1 + self.weight if self.add_unit_offset else self.weight, self.eps)


class FusedMLP(litgpt.model.LLaMAMLP):
    def forward(self, x: Tensor) -> Tensor:
        return self.proj(fused.swiglu(self.fc_1(x), self.fc_2(x)))


class FusedAttention(Attention):
    """For packed samples. It also leaves grouped keys and values to the kernel, where litgpt repeats them."""

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Any = None, *cache_positions: Any) -> Tensor:
        if not isinstance(mask, Packing):
            return super().forward(x, cos, sin, mask, *cache_positions)
        config = self.config
        q, k, v = self.qkv(x).split(config.qkv_rows(), dim=-1)
        if config.norm_qk and config.norm_qk_type == "olmo2":
            q, k = self.norm_q(q), self.norm_k(k)
        q, k, v = (heads.unflatten(-1, (-1, config.head_size)) for heads in (q, k, v))
        if config.norm_qk and config.norm_qk_type == "default":
            q, k = self.norm_q(q), self.norm_k(k)
        q, k = (fused.rotate(heads, cos[:, :, None], sin[:, :, None]) for heads in (q, k))
        v = v.contiguous()  # a view would keep the unrotated queries and keys in memory
        q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
        return self.proj(attend(q, k, v, mask, self.window, self.scale).flatten(-2))


def fuse_layers(model: nn.Module, config: Any) -> None:
    classes: dict[type, type] = {litgpt.model.RMSNorm: FusedRMSNorm, litgpt.model.LLaMAMLP: FusedMLP}
    has_usual_rotation = config.rope_n_elem == config.head_size and not config.rope_interleave
    if has_usual_rotation and not (config.attention_logit_softcapping or config.attention_dropout):
        classes[Attention] = FusedAttention
    for module in model.modules():
        module.__class__ = classes.get(type(module), type(module))
