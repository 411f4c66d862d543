"""Builds a model with its weights, for use outside a run."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from optimist.causal_lm import CausalLM
from optimist.model.adapters.lora import Adapter
from optimist.model.loading.backends import LoadOptions, saved_spec
from optimist.model.loading.checkpoints import open_source, switch_backend
from optimist.model.loading.state_dict import LazyStateDict, WeightSource
from optimist.model.native.spec import NativeSpec
from optimist.model.spec import ModelSpec

CPU = torch.device("cpu")


@dataclass(frozen=True)
class SavedModel:
    """A checkpoint of any backend. `base` is where an adapter's base model is, if it has moved."""

    folder: Path
    base: str | None = None
    options: LoadOptions = field(default_factory=LoadOptions)

    @cached_property
    def spec(self) -> ModelSpec:
        return saved_spec(self.folder, self.options)

    @cached_property
    def adapter(self) -> Adapter | None:
        return Adapter.from_checkpoint(self.folder)

    @cached_property
    def source(self) -> WeightSource:
        return open_source(self.folder, self.base, self.options)

    def parameter_count(self) -> int:
        return sum(shape.numel() for shape in self.source.weights.shapes.values()) if self.source.weights else 0

    def fingerprint(self) -> list[str]:
        return [each.fingerprint() for each in (self.source.weights, self.source.adapter) if each]

    def merged_weights(self) -> LazyStateDict:
        """The full model's, with any adapter merged."""
        assert self.source.weights
        return self.spec.merged_weights(self.source, self.adapter) if self.adapter else self.source.weights

    def as_native(self) -> tuple["SavedModel", NativeSpec]:
        """On the native backend. Converting it from the other merges an adapter."""
        if isinstance(self.spec, NativeSpec):
            return self, self.spec
        return SavedModel(switch_backend(self.folder, self.base, replace(self.options, backend="native"))).as_native()

    def load(self, length: int, device: torch.device = CPU, dtype: torch.dtype = torch.float32) -> CausalLM:
        """As it was trained, in evaluation mode."""
        model = self.spec.build(length, self.source, self.adapter)
        if next(model.parameters()).is_meta:
            model.materialize(0, device, dtype)
        return model.to(device, dtype).eval()
