"""The native model, as its config fields describe it."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from args import ceil_div
from optimist.model.adapters import lora
from optimist.model.loading import vocabulary
from optimist.model.loading.state_dict import WeightSource
from optimist.model.native.config import Config, make_config, saved_fields, stated_vocab_size
from optimist.model.native.gpt import GPT, VOCABULARY_TENSORS
from optimist.model.native.tensor_parallel import check_splits
from optimist.model.spec import Origin
from optimist.utils import console


@dataclass(frozen=True)
class NativeDefinition:
    """A `ModelDefinition`. `fields` are those of `Config`."""

    fields: dict[str, Any]
    origin: Origin = field(default_factory=Origin)
    backend = "native"

    @classmethod
    def from_checkpoint(cls, folder: Path) -> "NativeDefinition":
        return cls(saved_fields(folder), Origin.from_checkpoint(folder))

    @property
    def config(self) -> Config:
        return make_config(self.fields)

    @property
    def label(self) -> str:
        return self.config.display_name

    @property
    def context_length(self) -> int:
        return self.config.block_size

    default_length = context_length

    @property
    def vocab_size(self) -> int | None:
        return stated_vocab_size(self.fields)

    def with_vocabulary(self, tokens: int, multiple_of: int = 1) -> "NativeDefinition":
        if self.vocab_size is None:
            return self._with(vocab_size=tokens)
        if tokens <= self.vocab_size:
            return self
        rows = self.config.padded_vocab_size
        rows = rows if tokens <= rows else ceil_div(tokens, multiple_of) * multiple_of
        return self._with(vocab_size=tokens, padded_vocab_size=rows)

    def check_run(self, tensor_parallel: int, ranks: int) -> None:
        config = self.config
        check_splits(config, tensor_parallel)
        if config.n_expert and not (config.router_aux_loss_coef or config.n_expert_groups):
            console.warn("nothing balances the load on this model's experts. See model_config.router_aux_loss_coef.")

    def new_adapter(self, adapter: lora.Adapter) -> tuple["NativeDefinition", lora.Adapter]:
        # Once an adapter on the head is merged, the head differs from the embedding.
        return self._with(tie_embeddings=False) if adapter.lora.head else self, adapter

    def build(self, length: int, weights: WeightSource, adapter: lora.Adapter | None = None) -> GPT:
        config = self.config
        model = empty_model(config, length, vocabulary.extended(weights, VOCABULARY_TENSORS, config.padded_vocab_size))
        model.origin, model.adapter = self.origin, adapter
        if adapter:
            lora.add_adapters(model, adapter.lora, sorted(adapter.tokens))
        return model

    def save(self, folder: Path) -> None:
        self.config.save(folder)
        self.origin.save(folder)

    def _with(self, **changes: Any) -> "NativeDefinition":
        return dataclasses.replace(self, fields=self.fields | changes)


def empty_model(config: Config, length: int, weights: WeightSource | None = None) -> GPT:
    """On the meta device, where it takes no memory, for sequences of up to `length` tokens."""
    with torch.device("meta"):
        model = GPT(config)
        model.max_seq_length = length
    model.weight_source = weights or WeightSource()
    return model
