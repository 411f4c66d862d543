"""Builds a model with its weights, for use outside a run."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from optimist.causal_lm import CausalLM
from optimist.model.adapters.lora import Adapter
from optimist.model.loading.backends import LoadOptions, saved_definition
from optimist.model.loading.checkpoints import open_source
from optimist.model.loading.state_dict import WeightSource
from optimist.model.spec import ModelDefinition

CPU = torch.device("cpu")


@dataclass(frozen=True)
class SavedModel:
    """A checkpoint of any backend. `base` is where an adapter's base model is, if it has moved."""

    folder: Path
    base: str | None = None
    options: LoadOptions = field(default_factory=LoadOptions)

    @cached_property
    def definition(self) -> ModelDefinition:
        return saved_definition(self.folder, self.options)

    @cached_property
    def adapter(self) -> Adapter | None:
        return Adapter.from_checkpoint(self.folder)

    @cached_property
    def source(self) -> WeightSource:
        return open_source(self.folder, self.base, self.options)

    def parameter_count(self) -> int:
        return sum(shape.numel() for shape in self.source.weights.shapes.values()) if self.source.weights else 0

    def load(self, length: int, device: torch.device = CPU, dtype: torch.dtype = torch.float32) -> CausalLM:
        """As it was trained."""
        return load_model(self.definition, self.source, self.adapter, length, device, dtype)


def load_model(
    definition: ModelDefinition,
    source: WeightSource,
    adapter: Adapter | None,
    length: int,
    device: torch.device = CPU,
    dtype: torch.dtype = torch.float32,
) -> CausalLM:
    """In evaluation mode."""
    model = definition.build(length, source, adapter)
    if next(model.parameters()).is_meta:
        model.materialize(0, device, dtype)
    return model.to(device, dtype).eval()
