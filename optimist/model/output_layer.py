"""Takes the hidden states out of a model that would go on to compute its logits, which the fused loss avoids."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


class HeadReached(Exception):
    """Ends a forward pass at the output layer."""


@contextmanager
def stop_at(layer: nn.Module) -> Iterator[list[Tensor]]:
    """A call of `layer` adds its input to the list, and raises `HeadReached`."""
    inputs: list[Tensor] = []

    def stop(module: nn.Module, args: tuple[Any, ...]) -> None:
        inputs.append(args[0])
        raise HeadReached

    with layer.register_forward_pre_hook(stop):
        yield inputs
