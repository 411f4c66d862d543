"""Optimizers that orthogonalize the update of each matrix, following Keller Jordan's Muon."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim.base import O2NC, Group
from optim.bundles import bundles
from optim.kernel import Fields
from optim.oftrl import OFTRL
from optim.products import onednn_matmul

# Muon's quintic iteration. It maximizes the slope at zero, so singular values end up near 1 without converging to it.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
PAIR_STEPS_FROM_ROWS = 384
ADAM_UPDATE_RMS = 0.2
ELEMENTS_IN_A_STACK = 1 << 26


def orthogonalize(
    matrices: Tensor, allows_bf16: bool = True, steps: int | None = None, cpu_products: str = "torch"
) -> Tensor:
    """Moves the singular values of a matrix, or of each in a batch, toward 1 by Newton-Schulz iteration.

    See `Orthogonalizing` for the other arguments.
    """
    tall = matrices.size(-2) > matrices.size(-1)
    x = matrices.reshape(-1, *matrices.shape[-2:])
    x = x.mT if tall else x
    for order in (math.inf, 2):  # the max norm first, because the squares of a tiny update would underflow
        x = x / torch.linalg.vector_norm(x, order, (1, 2), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    x = x.to(_working_dtype(x, allows_bf16, cpu_products))
    steps = steps or NEWTON_SCHULZ_STEPS
    rows, columns = x.shape[1:]
    pairs = steps // 2 if cpu_products != "torch" and rows >= PAIR_STEPS_FROM_ROWS and columns >= 2 * rows else 0
    for is_pair in [True] * pairs + [False] * (steps - 2 * pairs):
        x = _newton_schulz(x, is_pair, cpu_products)
    return (x.mT if tall else x).contiguous().to(matrices.dtype).reshape(matrices.shape)


def _working_dtype(x: Tensor, allows_bf16: bool, cpu_products: str) -> torch.dtype:
    """Most CPUs are far slower in bf16."""
    is_on_gpu = allows_bf16 and x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if x.dtype == torch.float32 and (is_on_gpu or cpu_products == "bf16") else x.dtype


def _newton_schulz(x: Tensor, is_pair: bool, cpu_products: str) -> Tensor:
    """One step, x ← (a + Z) x with Z = b G + c G² and G = x xᵀ, or a pair of them.

    A pair gets its second G from the first, as (a + Z) G (a + Z). That takes three square products instead of two with
    the long side. More than two steps at once would amplify bf16's rounding too much.
    """

    def addmm(term: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float = 1) -> Tensor:
        if cpu_products == "onednn":
            product = onednn_matmul(left, right)
            return (product if alpha == 1 else product.mul_(alpha)).add_(term, alpha=beta)
        if cpu_products == "bf16" and not term.is_contiguous():  # keeps a tall matrix's layout, which saves two copies
            return torch.baddbmm(term.mT, right.mT, left.mT, beta=beta, alpha=alpha).mT
        return torch.baddbmm(term, left, right, beta=beta, alpha=alpha)

    a, b, c = NEWTON_SCHULZ
    gram = onednn_matmul(x, x.mT) if cpu_products == "onednn" else x @ x.mT
    first = addmm(gram, gram, gram, b, c)
    if not is_pair:
        return addmm(x, first, x, a)
    half = addmm(gram, first, gram, a)
    gram = addmm(half, half, first, a)
    second = addmm(gram, gram, gram, b, c)
    return addmm(x, addmm(first, second, first, a).add_(second, alpha=a), x, a * a)


def check_whole_number(name: str, value: int) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a whole number from 1, not {value!r}")
    return value


class Orthogonalizing(O2NC):
    """Base class that orthogonalizes the update of every 2-D parameter, and scales it to the RMS of Adam's.

    Put the embeddings and the output head in a parameter group with `"orthogonalize": False`. In a group with
    `"stacked": True`, a 3-D parameter is a stack of matrices, such as fused experts, and each is orthogonalized.
    """

    allows_bf16 = True
    """Whether to orthogonalize in bf16 on a GPU, which is many times faster than fp32."""
    cpu_products = "torch"
    """On a CPU: "torch" or "onednn" in fp32, or "bf16", which is faster only with bf16 instructions."""
    ns_steps = NEWTON_SCHULZ_STEPS
    """The Newton-Schulz steps. A parameter group may have its own."""

    def add_param_group(self, param_group: Group) -> None:
        check_whole_number("ns_steps", param_group.get("ns_steps", self.ns_steps))
        super().add_param_group(param_group)

    def reshapes(self, param: Tensor, group: Group) -> bool:
        is_matrix = param.ndim == 2 or (param.ndim == 3 and group.get("stacked", False))
        return is_matrix and group.get("orthogonalize", True)

    def reshape(self, update: Tensor, group: Group) -> Tensor:
        return self._orthogonalize(update, group) * _step_size(update, group)

    def reshape_all(self, updates: dict[Tensor, Tensor], group: Group) -> Iterator[dict[Tensor, Tensor]]:
        """Batches matrices of the same shape, because kernel launches would dominate their small matrix products."""
        can_batch = type(self).reshape is Orthogonalizing.reshape  # an override expects a single matrix
        if not (can_batch and self.shards.are_whole and updates):
            yield from super().reshape_all(updates, group)
            return
        for params in bundles(self.shards.own_part(updates), Tensor.size, ELEMENTS_IN_A_STACK):
            own = [updates[param] for param in params]
            torch._foreach_copy_(own, self._orthogonalize(torch.stack(own), group).unbind())
        # Before they are scaled, they have no more bits than they were computed in.
        dtype = _working_dtype(next(iter(updates.values())), self.allows_bf16, self.cpu_products)
        self.shards.share({param: [update] for param, update in updates.items()}, dtype)
        for params in bundles(updates, Tensor.size, ELEMENTS_IN_A_STACK):
            torch._foreach_mul_([updates[param] for param in params], _step_size(params[0], group))
            yield {param: updates[param] for param in params}

    def _orthogonalize(self, update: Tensor, group: Group) -> Tensor:
        return orthogonalize(update, self.allows_bf16, group.get("ns_steps", self.ns_steps), self.cpu_products)


def _step_size(update: Tensor, group: Group) -> float:
    return group["lr"] * ADAM_UPDATE_RMS * math.sqrt(max(update.shape[-2:]))


class OMuon(Orthogonalizing, OFTRL):
    """Optimistic Muon: `OFTRL` whose updates of matrices are orthogonalized.

    Δ = η · 0.2 · sqrt(max(rows, columns)) · orthogonalize(OFTRL's Δ)

    Args: as for `OFTRL`. See `Orthogonalizing` for `ns_steps` and the choice of matrices.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-4,
        betas: tuple[float, float] = (0.9, 0.95),
        *others: Any,
        ns_steps: int = NEWTON_SCHULZ_STEPS,
        **options: Any,
    ) -> None:
        self.ns_steps = check_whole_number("ns_steps", ns_steps)
        super().__init__(params, lr, betas, *others, **options)


class Muon(Orthogonalizing):
    """Orthogonalized Nesterov momentum for matrices, and AdamW for the other parameters.

    m ← β1 m + (1−β1) g;  Δ = −η · 0.2 · sqrt(max(rows, columns)) · orthogonalize(β1 m + (1−β1) g)

    Args: as for `O2NC`, with `betas` = (β1, β2). See `Orthogonalizing` for `ns_steps` and the choice of matrices.
    """

    slots = OFTRL.slots
    squared_slots = OFTRL.squared_slots

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-4,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        eps_root: float = 0.0,
        weight_decay: float = 0.0,
        ns_steps: int = NEWTON_SCHULZ_STEPS,
        **options: Any,
    ) -> None:
        self.ns_steps = check_whole_number("ns_steps", ns_steps)
        defaults = dict(lr=lr, betas=betas, eps=eps, eps_root=eps_root, weight_decay=weight_decay)
        super().__init__(params, defaults, **options)

    def slots_of(self, param: Tensor, group: Group) -> tuple[str, ...]:
        return ("momentum",) if self.reshapes(param, group) else self.slots

    @staticmethod
    def update(g: Tensor, h: Tensor | None, s: Fields, c: Fields) -> Tensor:
        if not c.reshaped:
            return OFTRL.update(g, None, s, c)
        s.momentum = c.beta1 * s.momentum + c.blend1 * g
        return -(c.beta1 * s.momentum + c.blend1 * g)
