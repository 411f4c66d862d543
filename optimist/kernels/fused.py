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
    """Rotates as many features as `cos` has, in pairs that are half of those apart. The angles get no gradient."""
    return _Rotate.apply(x, cos, sin)


def split_and_rotate(heads: Tensor, counts: tuple[int, int, int], cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """The queries, keys and values among the heads of (rows, length, heads, size), with the first two rotated."""
    return _SplitAndRotate.apply(heads, counts, cos, sin)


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


class _SplitAndRotate(Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, counts: tuple[int, int, int], cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        q, k, v = heads.split(counts, dim=2)
        first, second = sin.chunk(2, -1)
        return *(_rotated(each, cos, first, second, direction=1) for each in (q, k)), v.contiguous()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        rotated = [_rotated(each, cos, second, first, direction=-1) for each in grads[:2]]
        return torch.cat([*rotated, grads[2]], dim=2), None, None, None


def _rotated(x: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, direction: int) -> Tensor:
    size = cos.size(-1)
    half = size // 2
    result = x * (cos if size == x.size(-1) else F.pad(cos, (0, x.size(-1) - size), value=1.0))
    result[..., :half].addcmul_(x[..., half:size], first_sin, value=-direction)
    result[..., half:size].addcmul_(x[..., :half], second_sin, value=direction)
    return result
