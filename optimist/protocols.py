"""What a recipe hands to the loop, and what it gets back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from args import RunArgs
from optimist.callbacks.early_stopping import Best
from optimist.data.examples import MultipleChoiceSet
from optimist.data.sampler import Dataset, Mixture
from optimist.distributed.topology import find_topology
from optimist.model.lora import is_adapter
from optimist.model.native.gpt import GPT, Footprint, footprint
from optimist.model.native.tensor_parallel import split_model
from optimist.model.state_dict import ADAPTER_WEIGHTS_FILE, WEIGHTS_FILE
from optimist.model.weights import WeightSource, allocate, initial_weights, materialize


@dataclass(frozen=True)
class Task:
    model: nn.Module
    """On the meta device. It is called as `GPT` is."""
    materialize: Callable[[torch.device, torch.dtype], None]
    """Gives the whole model its initial weights, for that device and dtype. A sharded run uses the next four."""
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
    saves: Callable[[str], bool]
    """Whether checkpoints hold the weight of that name."""
    weights_file: str
    save_definition: Callable[[Path], None]
    """Writes what loading the weights takes: the model's definition and the tokenizer."""
    train: Dataset | Mixture
    validation: Mapping[str, Dataset]
    length: int
    """The targets of a sample, or of the longest."""
    identity: dict[str, Any]
    """What a resumed run must share with its checkpoint."""
    description: dict[str, str]
    """Lines for the start of the run."""
    is_packed: bool = False
    """Whether the samples are examples, of unequal length. Each epoch of those ends with a step, short if need be."""
    multiple_choice_sets: Mapping[str, MultipleChoiceSet] = field(default_factory=dict)

    @classmethod
    def of(cls, model: GPT, origin: WeightSource, args: RunArgs, **rest: Any) -> "Task":
        """Fills in all that follows from the model."""
        model.recomputes_blocks = args.train.activation_checkpointing
        is_adapted = any(is_adapter(name) for name, _ in model.named_parameters())
        return cls(
            model=model,
            materialize=partial(materialize, model, origin),
            blocks=model.transformer.h,
            split_model=partial(split_model, model),
            allocate=partial(allocate, model),
            initial_weights=partial(initial_weights, model, origin),
            parameter_groups=model.parameter_groups,
            compile_model=model.compile_blocks,
            footprint=footprint(model, find_topology(args).accelerator),
            flops_per_token=model.flops_per_token(),
            saves=lambda name: is_adapter(name) or not is_adapted,
            weights_file=ADAPTER_WEIGHTS_FILE if is_adapted else WEIGHTS_FILE,
            length=model.max_seq_length,
            **rest,
        )


@dataclass(frozen=True)
class Outcome:
    out_dir: Path
    step: int
    validation: dict[str, float]
    """The last validation's metrics."""
    best: Best | None = None
    stopped_by: str | None = None
    """What ended the run early, saved, if anything did."""

    @property
    def val_loss(self) -> float | None:
        return self.validation.get("val_loss")
