"""RMSNorm, SwiGLU and rotary embeddings with hand-written gradients, for fp32 training on a CPU without compiling.

Autograd's versions store more activations and make many temporaries, which fragment glibc's heap.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import Function, once_differentiable


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _RMSNorm.apply(x, weight, eps)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, up)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates each pair of features that are half a head apart. `cos` and `sin` get no gradient."""
    return _Rotate.apply(x, cos, sin)


class _RMSNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.size(-1)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        product = grad * x
        weight_grad = scale.flatten() @ product.flatten(0, -2) if ctx.needs_input_grad[1] else None
        along_x = (product @ weight)[..., None] * scale.square()
        x_grad = torch.mul(grad, weight, out=product).addcmul_(x, along_x, value=-1 / x.size(-1)).mul_(scale)
        return x_grad, weight_grad, None


class _SwiGLU(Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad, gate).mul_(up), F.silu(gate).mul_(grad)


class _Rotate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _rotated(x, cos, first, second, direction=1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _rotated(grad, cos, second, first, direction=-1), None, None


def _rotated(x: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, direction: int) -> Tensor:
    result = x * cos
    half = x.size(-1) // 2
    result[..., :half].addcmul_(x[..., half:], first_sin, value=-direction)
    result[..., half:].addcmul_(x[..., :half], second_sin, value=direction)
    return result
