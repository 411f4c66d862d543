"""What a recipe hands to the loop, and what it gets back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from optimist.data.stream import Samples


@dataclass(frozen=True)
class Task:
    model: nn.Module
    """`model(inputs, targets=..., gradient_scale=...)` is the summed loss, and `model(inputs)` the logits."""
    parameter_groups: Callable[[], dict[str, list[nn.Parameter]]]
    compile_model: Callable[[], None]
    flops_per_token: int
    train: Samples
    validation: Mapping[str, Samples]
    length: int
    """Targets per sample."""
    identity: dict[str, Any]
    """What a resumed run must share with its checkpoint."""
    description: dict[str, str]
    """Lines for the start of the run."""
    weights_file: str
    save_definition: Callable[[Path], None]
    """Writes what loading the weights takes: the model's definition and the tokenizer."""


@dataclass(frozen=True)
class Outcome:
    out_dir: Path
    step: int
    val_loss: float | None
    stopped_by: str | None = None
    """What ended the run early, saved, if anything did."""
