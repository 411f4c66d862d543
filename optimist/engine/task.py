"""What a recipe hands to the loop, and what it gets back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from optimist.data.stream import Mixture, Samples
from optimist.model.footprint import Footprint


@dataclass(frozen=True)
class Task:
    model: nn.Module
    """On the meta device. `model(inputs, targets=..., gradient_scale=...)` is the summed loss, and `model(inputs)` the
    logits."""
    materialize: Callable[[], None]
    """Gives the whole model its initial weights, on the CPU. A sharded run uses the next four instead."""
    blocks: Sequence[nn.Module]
    split_model: Callable[[DeviceMesh], dict[str, Tensor]]
    """Applies tensor parallelism, and returns the new order of any rows that it regrouped."""
    allocate: Callable[[torch.device], None]
    initial_weights: Callable[[], Iterator[tuple[str, Tensor]]]
    parameter_groups: Callable[[], list[dict[str, Any]]]
    """Each has `params` and a `kind`: matrices, embeddings, head or vectors."""
    compile_model: Callable[[], None]
    footprint: Footprint
    flops_per_token: int
    train: Samples | Mixture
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
