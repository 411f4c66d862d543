"""The blocks under oneDNN's kernel: linear layers whose fp32 products go through it, and short attention in fp32."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable

from optim.products import onednn_linear, onednn_matmul
from optimist.model.native.attention import Attention
from optimist.utils.cpu import has_amx

LONGEST_FP32_ATTENTION = 256  # without AMX, torch's attention is faster in fp32 than in bf16 up to this length


class OneDNNLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        is_plain = type(self.weight) in (Tensor, nn.Parameter) and type(input) is Tensor  # not a DTensor, for one
        if is_plain and input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
            return _Linear.apply(input, self.weight, self.bias)
        return super().forward(input)


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        # A new tensor, not a view: callers may change it in place.
        return onednn_linear(x, weight, None if bias is None else bias.detach()).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.size(-1))
        return (
            onednn_linear(grad, weight.T) if for_x else None,
            onednn_matmul(rows.T, x.reshape(-1, x.size(-1))) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def use_onednn(blocks: Any) -> None:
    for module in nn.ModuleList(blocks).modules():
        if type(module) is nn.Linear:
            module.__class__ = OneDNNLinear
        elif isinstance(module, Attention) and not has_amx():
            module.longest_in_fp32 = LONGEST_FP32_ATTENTION
