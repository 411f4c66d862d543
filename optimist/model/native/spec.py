"""The native model, as its config fields describe it."""

import dataclasses
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from args import RunArgs, UsageError, ceil_div
from optimist.causal_lm import WEIGHTS_FILE
from optimist.model.adapters import lora
from optimist.model.loading import vocabulary
from optimist.model.loading.mapped import on_disk
from optimist.model.loading.state_dict import LazyStateDict, WeightSource
from optimist.model.loading.weight_files import save_for_torch
from optimist.model.native import families, merging, naming
from optimist.model.native.catalog import is_published_tied, named_fields
from optimist.model.native.config import Config, make_config, saved_fields, stated_vocab_size, validate_fields
from optimist.model.native.gpt import GPT, VOCABULARY_TENSORS
from optimist.model.native.stage import check_has_stages
from optimist.model.native.tensor_parallel import check_splits, split_problems
from optimist.model.spec import ModelSpec, Origin, Rotation
from optimist.utils import console, files
from optimist.utils.refusals import refuse_new_run

SHAPE = ("n_layer", "n_head", "n_embd")


@dataclass(frozen=True)
class NativeSpec(ModelSpec):
    """`fields` are those of `Config`."""

    fields: dict[str, Any]
    backend = "native"
    context_key = "block_size"
    position_keys = (
        "block_size",
        "rope_base",
        "yarn_factor",
        "yarn_context",
        "rope_adjustments",
        "rope_condense_ratio",
    )

    @classmethod
    def from_checkpoint(cls, folder: Path) -> "NativeSpec":
        return cls(saved_fields(folder), origin=Origin.from_checkpoint(folder))

    @property
    def config(self) -> Config:
        return make_config(self.fields)

    @property
    def label(self) -> str:
        return self.config.display_name

    @property
    def context_length(self) -> int:
        return self.config.block_size

    @property
    def vocab_size(self) -> int | None:
        return stated_vocab_size(self.fields)

    def for_run(self, args: RunArgs) -> "NativeSpec":
        fields = dict(self.fields)
        overrides = dict(args.model_config or {})
        if "vocab_size" in overrides:
            fields.pop("padded_vocab_size", None)
        if args.train.tie_embeddings is not None:
            overrides["tie_embeddings"] = args.train.tie_embeddings
        if "n_layer" in overrides and "label" in fields:  # config.json's lists have an entry for each layer
            for key in ("sliding_window_indices", "rope_indices"):
                if fields.get(key):
                    fields[key] = fields[key][: validate_fields(overrides)["n_layer"]]
        return dataclasses.replace(self, fields=validate_fields(fields | overrides))

    def with_known_name(self, name: str, amended: Collection[str]) -> "NativeSpec":
        """A Hugging Face model's config.json outranks the name."""
        named, config = make_config(named_fields(name)), self.config
        if not self.origin.config:
            kept = {key: self.fields[key] for key in ("padded_vocab_size", "tie_embeddings") if key in self.fields}
            return dataclasses.replace(self, fields=named_fields(name) | kept)
        for key in SHAPE:
            if key not in amended and getattr(named, key) != getattr(config, key):
                raise UsageError(
                    f"model_name {name} has {key} {getattr(named, key)}, and the checkpoint {getattr(config, key)}. "
                    "Leave model_name out.",
                    "model_name",
                )
        # The name still sets the default sample length, which is shorter for some, such as pythia-14m.
        if config.learned_positions or "label" not in self.fields:
            return self
        return self._with(block_size=min(named.block_size, config.block_size))

    def with_vocabulary(self, tokens: int, multiple_of: int = 1) -> "NativeSpec":
        if self.vocab_size is None:
            return self._with(vocab_size=tokens)
        if tokens <= self.vocab_size:
            return self
        rows = self.config.padded_vocab_size
        rows = rows if tokens <= rows else ceil_div(tokens, multiple_of) * multiple_of
        return self._with(vocab_size=tokens, padded_vocab_size=rows)

    def rotation(self) -> Rotation | None:
        config = self.config
        return Rotation(config.rope_base, config.yarn_factor, config.yarn_context) if config.rope_n_elem else None

    def with_context(self, length: int, rotation: Rotation | None) -> "NativeSpec":
        if self.config.learned_positions:
            raise UsageError(
                f"{self.label} has learned positions, so its context cannot be extended to {length:,} tokens. Lower "
                "train.max_seq_length.",
                "train.max_seq_length",
            )
        fields = dict(zip(("rope_base", "yarn_factor", "yarn_context"), rotation or (), strict=False))
        return self._with(block_size=length, **fields)

    def with_positions_of(self, other: "NativeSpec") -> "NativeSpec":
        config = other.config
        return self._with(**{key: getattr(config, key) for key in self.position_keys})

    def check_run(self, tensor_parallel: int, ranks: int) -> None:
        config = self.config
        check_splits(config, tensor_parallel)
        if "beta_fast" in (config.rope_adjustments or ()):
            refuse_new_run(
                "model_config.rope_adjustments asks for litgpt's YaRN, which is not the one that other tools compute.",
                {
                    "To extend a checkpoint": "--rope_scaling yarn",
                    "To set it": "--model_config.yarn_factor F --model_config.yarn_context L",
                },
            )
        if config.n_expert and config.mlp_class_name != "LLaMAMoE":
            refuse_new_run(
                f"model_config.n_expert is {config.n_expert}, but the model's {config.mlp_class_name} has no experts.",
                {"For a new model with experts": "--model_config.mlp_class_name LLaMAMoE"},
            )
        elif config.n_expert and not (config.router_aux_loss_coef or config.n_expert_groups):
            console.warn("nothing balances the load on this model's experts. See model_config.router_aux_loss_coef.")

    def plan_warnings(self) -> list[str]:
        size = self.config.head_size
        return [f"the head size is {size}. GPUs are fastest at a multiple of 64."] if size % 64 else []

    def tying_warnings(self, parameters: int) -> list[str]:
        config = self.config
        if config.tie_embeddings or not is_published_tied(config.name):
            return []
        tied = console.count(parameters - config.padded_vocab_size * config.n_embd)
        return [f"{config.name}'s head is untied here. --train.tie_embeddings true gives the published {tied}."]

    def can_split(self, tensor_parallel: int, pipeline_parallel: int) -> bool:
        config = self.config
        if pipeline_parallel > 1 and config.router_aux_loss_coef:
            return False
        return not split_problems(config, tensor_parallel)

    def pipeline_blocks(self) -> int:
        check_has_stages(self.config)
        return self.config.n_layer

    def new_adapter(self, adapter: lora.Adapter) -> tuple["NativeSpec", lora.Adapter]:
        # Once an adapter on the head is merged, the head differs from the embedding.
        return self._with(tie_embeddings=False) if adapter.lora.head else self, adapter

    def build(self, length: int, weights: WeightSource, adapter: lora.Adapter | None = None) -> GPT:
        config = self.config
        model = empty_model(config, length, vocabulary.extended(weights, VOCABULARY_TENSORS, config.padded_vocab_size))
        model.origin = self.origin
        model.adapter = adapter
        if adapter:
            lora.add_adapters(model, adapter.lora, sorted(adapter.tokens))
        return model

    def save(self, folder: Path) -> None:
        self.config.save(folder)
        self.origin.save(folder)

    def merged_weights(self, source: WeightSource, adapter: lora.Adapter) -> LazyStateDict:
        return merging.merged_weights(self.config, adapter, source)

    def transformers_config(self) -> dict[str, Any]:
        base = self.origin.config
        base_type = (base.get("text_config") or {}).get("model_type") or base.get("model_type")
        source = families.to_transformers(self.config, base_type)
        if not source:
            raise UsageError(
                f"no transformers class is known to compute {self.label} as it is configured. It needs the native "
                "backend, and can be exported with --format litgpt."
            )
        return source

    def save_transformers_config(self, dtype: torch.dtype, target: Path) -> None:
        name = str(dtype).removeprefix("torch.")
        files.write_json(target / "config.json", self.transformers_config() | {"torch_dtype": name, "dtype": name})

    def transformers_tensors(self, weights: LazyStateDict) -> Iterator[tuple[str, Tensor]]:
        config, model_type = self.config, self.transformers_config()["model_type"]
        for tensors in weights.without(["lm_head.weight"] if config.tie_embeddings else []).in_groups():
            yield from naming.to_transformers(model_type, config, tensors).items()

    def save_for_litgpt(self, weights: LazyStateDict, target: Path) -> None:
        is_tied = self.config.tie_embeddings
        names = weights.without(["lm_head.weight"] if is_tied else []).shapes
        tensors = {name: on_disk(weights.read(name), target) for name in names}
        if is_tied:
            tensors["lm_head.weight"] = tensors["transformer.wte.weight"]
        self.save(target)
        save_for_torch(tensors, target / WEIGHTS_FILE)

    def save_for_peft(
        self, source: WeightSource, adapter: lora.Adapter, base: str, target: Path, base_config: dict
    ) -> None:
        from optimist.model.native.peft_export import save_for_peft  # it imports transformers, which takes seconds

        assert source.adapter
        save_for_peft(self.config, source.adapter, target, adapter, base)

    def _with(self, **changes: Any) -> "NativeSpec":
        return dataclasses.replace(self, fields=self.fields | changes)


def empty_model(config: Config, length: int, weights: WeightSource | None = None) -> GPT:
    """On the meta device, where it takes no memory, for sequences of up to `length` tokens."""
    with torch.device("meta"):
        model = GPT(config)
        model.max_seq_length = length
    model.weight_source = weights or WeightSource()
    return model
