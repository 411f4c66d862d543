"""Optimistic Muon with SOAP's preconditioner (Vyas et al., 2024) on one side of each matrix."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from optim.base import Group
from optim.kernel import Fields
from optim.muon import OMuon, check_whole_number
from optim.oftrl import OFTRL

BLOCK_SIZE = 1024
REFRESH_INTERVAL = 5
EARLY_STEPS = 20  # the eigenbasis starts as the identity, so it is refreshed at each of these
GRAM_BETA = 0.9
# All relative to the mean. With much less, the basis and the steps of directions that have little gradient come from
# rounding errors, and runs on different layouts drift apart.
SHIFT, DAMPING = 0.3, 0.1
ROW_DAMPING = 1e-4  # the head's rows are not rotated, and those of rare tokens need their full step


class OSoap(OMuon):
    """`OMuon` with the second moment of each matrix kept in the eigenbasis Q of its gradients' Gram matrix.

    C ← 0.9 C + 0.1 GᵀG;  Q ← QR(C Q / mean(diag C) + 0.3 Q), one step of orthogonal iteration
    m ← β1 m + (1−β1) G;  m̃ = β1 m + (1−β1) h;  v ← β2 v + (1−β2) (G Q)²
    U = (m̃ Q / root(v + 0.1 mean(v))) Qᵀ, with Adam's bias corrections
    Δ = −η · 0.2 · sqrt(max(rows, columns)) · orthogonalize(U)

    Q is on the shorter side of the matrix. Give the output head a parameter group with `"orthogonalize": False` and
    `"precondition": True`. Then Δ = −η U, and v is the product of each row's mean of G² and the diagonal of Qᵀ C Q,
    scaled to a mean of 1. Other parameters take `OFTRL`.

    Args:
        refresh_interval: Steps between updates of Q, after the first 20.
        block_size: A longer side is divided into equal blocks of at most this size, each with its own Q.
        **options: As for `OMuon`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-4,
        betas: tuple[float, float] = (0.9, 0.95),
        *others: Any,
        refresh_interval: int = REFRESH_INTERVAL,
        block_size: int = BLOCK_SIZE,
        **options: Any,
    ) -> None:
        self.refresh_interval = check_whole_number("refresh_interval", refresh_interval)
        self.block_size = check_whole_number("block_size", block_size)
        super().__init__(params, lr, betas, *others, **options)

    @staticmethod
    def update(g: Tensor, h: Tensor | None, s: Fields, c: Fields) -> Tensor:
        if not c.reshaped:
            return OFTRL.update(g, h, s, c)
        m = s.momentum = c.beta1 * s.momentum + c.blend1 * g
        return -c.debias1 * (m if h is None else c.beta1 * m + c.blend1 * h)

    def reshapes(self, param: Tensor, group: Group) -> bool:
        return super().reshapes(param, group) or (param.ndim == 2 and group.get("precondition", False))

    def slots_of(self, param: Tensor, group: Group) -> tuple[str, ...]:
        return ("momentum",) if self.reshapes(param, group) else self.slots

    def reshape_all(self, updates: dict[Tensor, Tensor], group: Group) -> Iterator[dict[Tensor, Tensor]]:
        is_head = not group.get("orthogonalize", True)
        states = {param: self._preconditioner_state(param, is_head) for param in updates}
        inputs = {param: [update, _gradient(param, update.dtype)] for param, update in updates.items()}
        names = ("gram", "basis", "row_variance") if is_head else ("gram", "basis")
        replicated = {param: [state[name] for name in names] for param, state in states.items()}

        def for_head(param: Tensor, update: Tensor, grad: Tensor) -> list[Tensor]:
            return [self._precondition_head(update, grad, states[param], group)]

        def for_matrix(param: Tensor, update: Tensor, grad: Tensor, variance: Tensor) -> list[Tensor]:
            update = self._precondition(update, grad, variance, states[param], group)
            return [update if self.shards.are_whole else self.reshape(update, group), variance]

        if is_head:
            for param, (update,) in self.shards.map_several(for_head, inputs, 1, replicated):
                yield {param: update}
            return
        inputs = {param: [*inputs[param], states[param]["variance"]] for param in self.shards.own_part(updates)}
        for param, (update, variance) in self.shards.map_several(for_matrix, inputs, 2, replicated):
            updates[param].copy_(update)
            states[param]["variance"] = variance
        # Any rank's state can then be saved. An override of `reshape` runs on all ranks, so it needs the updates too.
        is_overridden = type(self).reshape is not OMuon.reshape
        self.shards.share({p: [states[p]["variance"], *replicated[p], *[updates[p]] * is_overridden] for p in updates})
        if self.shards.are_whole:  # then they are orthogonalized in batches, each on the same rank
            yield from super().reshape_all(updates, group)
        elif updates:
            yield updates

    def _preconditioner_state(self, param: Tensor, is_head: bool) -> dict[str, Any]:
        """A provisional step gets a copy, which it may change."""
        state = self.state[param] if self.commits else {**self.state.get(param, {}), "step": self._next_step(param)}
        if "basis" not in state:
            momentum, shape = self.read_slot(param, "momentum"), self.shards.full_shape(param)
            blocks, size = blocks_of(shape[-1] if is_head else min(shape[-2:]), self.block_size)
            state["gram"] = momentum.new_zeros(*shape[:-2], blocks, size, size)
            state["basis"] = state["gram"] + torch.eye(size).to(momentum)
            if is_head:
                state["row_variance"] = momentum.new_zeros(shape[0])
            else:
                state["variance"] = torch.zeros_like(momentum)
        elif not self.commits:
            state |= {
                name: state[name].clone() for name in state.keys() & {"variance", "row_variance", "gram", "basis"}
            }
        return state

    def _precondition(
        self, update: Tensor, grad: Tensor, variance: Tensor, state: dict[str, Any], group: Group
    ) -> Tensor:
        """Returns U for full tensors, and updates `variance` and the state in place."""
        basis, is_wide = state["basis"], update.size(-2) < update.size(-1)
        update, grad, variance = (_as_blocks(x.mT if is_wide else x, basis) for x in (update, grad, variance))
        self._update_basis(grad, state)
        variance.lerp_((grad @ basis).square_(), 1 - group["betas"][1])
        result = _from_blocks((update @ basis).div_(_root(variance, DAMPING, state["step"], group)) @ basis.mT)
        return result.mT if is_wide else result

    def _precondition_head(self, update: Tensor, grad: Tensor, state: dict[str, Any], group: Group) -> Tensor:
        """Most rows have a gradient in few steps, so a factored second moment is the better estimate."""
        gram, basis, rows = state["gram"], state["basis"], state["row_variance"]
        self._update_basis(_as_blocks(grad, basis), state)
        rows.lerp_(torch.linalg.vector_norm(grad, dim=1).square_() / grad.size(1), 1 - group["betas"][1])
        columns = ((gram @ basis) * basis).sum(-2, keepdim=True).clamp(min=0)
        columns = columns / columns.mean().clamp(min=torch.finfo(columns.dtype).tiny) + DAMPING
        result = _from_blocks(_as_blocks(update, basis) @ ((basis * columns.rsqrt()) @ basis.mT))
        return result.div_(_root(rows, ROW_DAMPING, state["step"], group)[:, None]).mul_(group["lr"])

    def _update_basis(self, grad: Tensor, state: dict[str, Any]) -> None:
        gram, basis, step = state["gram"], state["basis"], state["step"]
        gram.lerp_(grad.mT @ grad, 1 - GRAM_BETA)
        if step <= EARLY_STEPS or step % self.refresh_interval == 0:
            scale = gram.diagonal(0, -2, -1).mean(-1)[..., None, None].clamp(min=torch.finfo(gram.dtype).tiny)
            basis.copy_(torch.linalg.qr((gram / scale) @ basis + SHIFT * basis).Q)

    def _check_hint(self, group: Group) -> None:
        super()._check_hint(group)
        if hasattr(self, "keeps_hints") and "variance" in (hint := self.hint_of(group)).inputs:
            raise ValueError(f"hint {hint} needs variance, which {type(self).__name__} keeps in another basis")


def blocks_of(side: int, block_size: int = BLOCK_SIZE) -> tuple[int, int]:
    """The number and the size of the fewest equal blocks of at most `block_size`."""
    blocks = next(count for count in range(-(-side // block_size), side + 1) if side % count == 0)
    return blocks, side // blocks


def _gradient(param: Tensor, dtype: torch.dtype) -> Tensor:
    assert param.grad is not None
    return param.grad.to_dense().to(dtype)


def _as_blocks(matrix: Tensor, basis: Tensor) -> Tensor:
    """A view of (rows, columns) as (blocks, rows, block size)."""
    return matrix.unflatten(-1, basis.shape[-3:-1]).transpose(-2, -3)


def _from_blocks(blocks: Tensor) -> Tensor:
    return blocks.transpose(-2, -3).flatten(-2)


def _root(variance: Tensor, damping: float, step: int, group: Group) -> Tensor:
    damped = (variance + damping * variance.mean()).div_(1 - group["betas"][1] ** step)
    return damped.add_(group["eps_root"]).sqrt_().add_(group["eps"] or torch.finfo(variance.dtype).tiny)
