"""A model that transformers implements, as its config.json describes it."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from args import RunArgs, UsageError
from optimist.model.adapters.lora import Adapter
from optimist.model.hf import adapters, export
from optimist.model.hf.config import context_length, is_built_in, load_config, refusing
from optimist.model.hf.merging import Merger
from optimist.model.hf.model import TransformersLM
from optimist.model.hf.network import empty_network
from optimist.model.hf.probe import Traits, has_experts, probe
from optimist.model.loading import vocabulary
from optimist.model.loading.state_dict import LazyStateDict, WeightSource
from optimist.model.spec import BACKEND_FILE, ModelSpec, Origin, Rotation
from optimist.utils import console, files
from optimist.utils.text import did_you_mean

UPGRADE_COMMAND = "pip install --upgrade transformers"
_probed: dict[str, Traits] = {}


@dataclass(frozen=True)
class TransformersSpec(ModelSpec):
    """Any decoder-only model of transformers.

    Attributes:
        source: The content of config.json.
        code: The model's own Python files by name, which the user has trusted. None if transformers has the model.
        states_vocabulary: False while the size in `source` only stands in for the tokenizer's.
    """

    source: Mapping[str, Any]
    name: str
    code: Mapping[str, str] | None = None
    states_vocabulary: bool = True
    backend = "transformers"
    position_keys = ("max_position_embeddings", "rope_parameters", "rope_theta", "rope_scaling")

    @classmethod
    def from_source(
        cls, source: Mapping[str, Any], label: str, folder: Path, trust_remote_code: bool
    ) -> "TransformersSpec":
        """`folder` has the Python files, if the model comes with any."""
        model_type = source.get("model_type")
        has_code = "AutoModelForCausalLM" in (source.get("auto_map") or {})
        if source.get("quantization_config"):
            raise UsageError(f"{label} is stored quantized. Name the unquantized model, and see --quantize.")
        if has_code and trust_remote_code:
            return cls(source, label, {path.name: path.read_text(encoding="utf-8") for path in folder.glob("*.py")})
        if is_built_in(source):
            return cls({key: value for key, value in source.items() if key != "auto_map"}, label)
        if has_code:
            raise UsageError(
                f"{label} needs its own Python code, which is never run unasked. If you trust it, give "
                "--trust_remote_code.",
                "trust_remote_code",
            )
        raise UsageError(
            f"the installed transformers does not know the model_type {model_type!r} of {label}. If it is a recent "
            f"model, install the newest: {UPGRADE_COMMAND}"
        )

    @classmethod
    def from_checkpoint(cls, folder: Path, trust_remote_code: bool) -> "TransformersSpec":
        stored = files.read_json(folder / BACKEND_FILE)
        source = stored.get("config")
        if not (isinstance(source, dict) and "label" in stored):
            raise UsageError(f"{folder / BACKEND_FILE} is damaged: it needs the keys config and label.")
        if "auto_map" in source and not trust_remote_code:  # it is kept only if the run used that code
            source = source | {"model_type": None}
        spec = cls.from_source(source, stored["label"], folder, trust_remote_code)
        return dataclasses.replace(spec, origin=Origin.from_checkpoint(folder))

    @functools.cached_property
    def _classes(self) -> tuple[Any, Any]:
        config, model_class = load_config(self.source, self.code)
        if model_class is None or getattr(config, "is_encoder_decoder", False):
            raise UsageError(f"{self.label} is a {config.model_type}, which is not a decoder-only language model.")
        return config, model_class

    @property
    def label(self) -> str:
        return self.name

    @property
    def config(self) -> Any:
        return self._classes[0]

    @property
    def model_class(self) -> Any:
        return self._classes[1]

    @functools.cached_property
    def traits(self) -> Traits:
        key = files.fingerprint([self.source, self.code])
        if key not in _probed:
            _probed[key] = probe(self.model_class, self.config)
        return _probed[key]

    @property
    def context_length(self) -> int | None:
        return context_length(self.config)

    @property
    def vocab_size(self) -> int | None:
        return self.config.get_text_config(decoder=True).vocab_size if self.states_vocabulary else None

    def empty_network(self) -> Any:
        with refusing(f"transformers cannot build {self.label}"):
            return empty_network(self.model_class, self.config, self.traits.runner.attention)

    def for_run(self, args: RunArgs) -> "TransformersSpec":
        return self.amended(args.model_config or {}, args.train.tie_embeddings)

    def amended(self, overrides: Mapping[str, Any], tie_embeddings: bool | None = None) -> "TransformersSpec":
        """With the keys of `model_config`, and `train.tie_embeddings`."""
        text = self.config.get_text_config(decoder=True)
        known = {*text.to_dict(), *self.source}
        overrides = {text.attribute_map.get(key, key): value for key, value in overrides.items()}
        if unknown := sorted(map(str, overrides.keys() - known)):
            raise UsageError(
                f"model_config.{unknown[0]} is not a key of config.json for a {text.model_type}."
                f"{did_you_mean(unknown[0], known)}",
                "model_config",
            )
        if tie_embeddings is not None:
            if tie_embeddings and not self.model_class._tied_weights_keys:
                raise UsageError(f"{self.model_class.__name__} cannot tie its embeddings.", "train.tie_embeddings")
            overrides["tie_word_embeddings"] = tie_embeddings
        if not overrides:
            return self
        source = dict(self.source)
        if "num_hidden_layers" in overrides and "layer_types" not in overrides and source.get("layer_types"):
            source["layer_types"] = source["layer_types"][: overrides["num_hidden_layers"]]
        if text is not self.config or isinstance(source.get("text_config"), dict):
            overrides["text_config"] = {**source.get("text_config", {}), **overrides}
        is_stated = self.states_vocabulary or "vocab_size" in overrides
        return dataclasses.replace(self, source=source | overrides, states_vocabulary=is_stated)

    def with_vocabulary(self, tokens: int, multiple_of: int = 1) -> "TransformersSpec":
        return self if tokens <= (self.vocab_size or 0) else self.amended({"vocab_size": tokens})

    def rotation(self) -> Rotation | None:
        rope = self._rope_parameters()
        if not rope:
            return None
        if "rope_theta" not in rope or rope.get("rope_type", "default") not in ("default", "yarn"):
            kind = rope.get("rope_type", "different in each kind of layer")
            raise UsageError(
                f"there is no rule to extend {self.label}'s rotary embedding, which is {kind}. Set "
                "model_config.rope_parameters, or keep it with --rope_scaling none.",
                "rope_scaling",
            )
        return Rotation(rope["rope_theta"], rope.get("factor"), rope.get("original_max_position_embeddings"))

    def with_context(self, length: int, rotation: Rotation | None) -> "TransformersSpec":
        spec = self.amended({self.context_key: length})
        if rotation is None:
            return spec
        rope = self._rope_parameters() | {"rope_theta": float(rotation.base)}
        if rotation.yarn_factor:
            rope |= {"rope_type": "yarn", "factor": rotation.yarn_factor}
            rope["original_max_position_embeddings"] = rotation.yarn_context
        source = _without_keys(
            spec.source, ("rope_theta", "rope_scaling", "rotary_emb_base")
        )  # older names of the same
        return dataclasses.replace(spec, source=source).amended({"rope_parameters": rope})

    def with_positions_of(self, other: "TransformersSpec") -> "TransformersSpec":
        def merged(own: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
            keys = (*self.position_keys, "rotary_emb_base")
            result = _without_keys(own, keys) | {key: others[key] for key in keys if key in others}
            if isinstance(own.get("text_config"), dict):
                result["text_config"] = merged(own["text_config"], others.get("text_config") or {})
            return result

        return dataclasses.replace(self, source=merged(self.source, other.source))

    def _rope_parameters(self) -> dict[str, Any]:
        return dict(getattr(self.config.get_text_config(decoder=True), "rope_parameters", None) or {})

    def check_run(self, tensor_parallel: int, ranks: int) -> None:
        name = self.model_class.__name__
        network = self.empty_network()
        if tensor_parallel > 1:
            raise UsageError(
                f"tensor_parallel needs the native backend, and {self.label} runs on transformers. Use strategy fsdp.",
                "tensor_parallel",
            )
        if ranks > 1 and getattr(self.config, "layerdrop", None):
            raise UsageError("with layerdrop, ranks would run different layers. Set --model_config.layerdrop 0.")
        if has_experts(network) and not self.traits.has_aux_loss:
            console.warn(f"nothing balances the load on the experts: {name} has no auxiliary loss, or a weight of 0.")

    def new_adapter(self, adapter: Adapter) -> tuple["TransformersSpec", Adapter]:
        args = adapter.lora
        spec = self.amended({}, tie_embeddings=False) if args.head else self
        network = spec.empty_network()
        bypassed = spec.traits.bypassed_layers
        settings = adapters.lora_settings(network, bypassed, args, sorted(adapter.tokens))
        return spec, dataclasses.replace(adapter, peft=settings)

    def build(self, length: int, weights: WeightSource, adapter: Adapter | None = None) -> TransformersLM:
        network = self.empty_network()
        limit = self.traits.causal_length
        if limit and length > limit:
            raise UsageError(
                f"in the installed transformers, {type(network).__name__} sees later tokens in a sample of more than "
                f"{limit:,}, its chunk size. Lower train.max_seq_length, or raise the chunk size in config.json."
            )
        tables = {network.get_input_embeddings().weight, *network.get_output_embeddings().parameters()}
        names = [name for name, param in network.named_parameters(remove_duplicate=False) if param in tables]
        rows = network.get_output_embeddings().out_features
        return TransformersLM(self, length, vocabulary.extended(weights, names, rows), adapter)

    @property
    def is_text_tower(self) -> bool:
        return super().is_text_tower and self.config.model_type != self.origin.config["model_type"]

    def merged_weights(self, source: WeightSource, adapter: Adapter) -> LazyStateDict:
        assert source.weights and source.adapter
        model = self.build(1, source, adapter)
        return LazyStateDict(
            source.adapter.folder, model.base_shapes, Merger(model).read, (source.weights, source.adapter)
        )

    def transformers_config(self) -> dict[str, Any]:
        return dict(self.source)

    def save_transformers_config(self, dtype: torch.dtype, target: Path) -> None:
        export.write_config(self.empty_network(), self.source, dtype, target)
        self._save_code(target)

    def transformers_tensors(self, weights: LazyStateDict) -> Iterator[tuple[str, Tensor]]:
        return export.stored_tensors(self.empty_network(), weights)

    def save_for_peft(self, source: WeightSource, adapter: Adapter, base: str, target: Path, base_config: dict) -> None:
        assert source.adapter
        export.write_adapter(self.build(1, source, adapter), source.adapter, base, base_config, target)

    def architecture(self) -> dict[str, Any]:
        """The keys that decide what the weights mean."""
        ignored = ("drop", "aux_loss", "transformers_version")
        kept = {key: value for key, value in self.source.items() if not any(word in key for word in ignored)}
        return {"backend": self.backend, **kept} | ({"code": files.fingerprint(self.code)} if self.code else {})

    def save(self, folder: Path) -> None:
        files.write_json(folder / BACKEND_FILE, {"backend": self.backend, "label": self.label, "config": self.source})
        self._save_code(folder)
        self.origin.save(folder)

    def _save_code(self, folder: Path) -> None:
        for name, text in (self.code or {}).items():
            (folder / name).write_text(text, encoding="utf-8")


def _without_keys(source: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    kept = {key: value for key, value in source.items() if key not in keys}
    return kept | (
        {"text_config": _without_keys(kept["text_config"], keys)} if isinstance(kept.get("text_config"), dict) else {}
    )
