"""Finds out whether an optimizer gives the same result on shards, by trying it on a whole matrix and on its parts."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from args import OptimArgs, UsageError
from optim import O2NC, ContractError, HintOverflowError
from optim.catalog import ELEMENTWISE, find_optimizer, users_code
from optim.shards import Unsharded
from optimist.optimizers.factory import OptimizerOptions, build_optimizer

# Large enough for the optimizers that factor only large matrices, and long enough for most that precondition rarely.
ROWS = (136, 160)
COLUMNS = 144
STEPS = 12


class _RowShards(Unsharded):
    """One optimizer has all the shards of one matrix."""

    are_whole = False

    def map_whole(
        self, function: Callable[[Tensor, Tensor], Tensor], tensors: dict[Tensor, Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        if tensors:
            full = function(next(iter(tensors)), torch.cat(list(tensors.values())))
            yield from zip(tensors, full.split(ROWS), strict=True)


def why_not_elementwise(args: OptimArgs) -> str | None:
    """None if it is."""
    code = users_code(args.name, args.hint_method)
    if not code or find_optimizer(args.name).class_path in ELEMENTWISE:
        return None
    hint_method = "none" if args.hint_method == "cheating" else args.hint_method
    args = dataclasses.replace(args, learning_rate=0.01, min_lr=None, state_bits=None, hint_method=hint_method)
    with torch.random.fork_rng([]):
        try:
            whole, _ = _train(args, (sum(ROWS),))
            parts, state = _train(args, ROWS)
        except HintOverflowError:
            return None  # the run will say so itself
        except ContractError as error:
            raise UsageError(f"{error}.") from error
        except (RuntimeError, ArithmeticError) as error:
            return f"a trial on a small matrix failed with {type(error).__name__}"
    for name, is_like_param in state.items():
        if not is_like_param:
            return f"its state `{name}` does not have the parameter's shape"
    # A few elements may sit on a threshold, such as that of a sign.
    if (
        ~torch.isclose(whole, parts, rtol=1e-3, atol=1e-3 * whole.abs().mean().item(), equal_nan=True)
    ).float().mean() > 1e-3:
        return "a matrix and its two halves get different updates"
    return None


def _train(args: OptimArgs, rows: tuple[int, ...]) -> tuple[Tensor, dict[str, bool]]:
    """The change of the weights, and for each state entry whether it is a number or has the parameter's shape."""
    generator = torch.Generator().manual_seed(0)
    # The halves differ in scale, as real shards may, so that a norm or a mean over one of them shows.
    scales = torch.logspace(-1, 0.5, sum(ROWS))[:, None]
    start, *grads = torch.randn(STEPS + 1, sum(ROWS), COLUMNS, generator=generator) * scales + 0.1 * scales
    params = [nn.Parameter(part.clone()) for part in start.split(rows)]
    optimizers: list[Any] = [build_optimizer(args, {"matrices": params}, OptimizerOptions())[0]]
    if not isinstance(optimizers[0], O2NC):  # it would see only its own rank's shard
        optimizers = [build_optimizer(args, {"matrices": [param]}, OptimizerOptions())[0] for param in params]
    elif len(params) > 1:
        optimizers[0].shards = _RowShards()
    for grad in grads:
        for param, part in zip(params, grad.split(rows), strict=True):
            param.grad = part.clone()
        for optimizer in optimizers:
            getattr(optimizer, "train", lambda: None)()
            optimizer.step()
    state = {name: _is_like(value, params[0]) for name, value in optimizers[0].state[params[0]].items()}
    return torch.cat([param.detach() for param in params]) - start, state


def _is_like(value: Any, param: Tensor) -> bool:
    if torch.is_tensor(value):
        return value.shape == param.shape or value.numel() == 1
    return not isinstance(value, list | tuple | dict) or not value
