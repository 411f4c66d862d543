"""Writes a checkpoint for other tools: a model for transformers or litgpt, or an adapter for PEFT."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from args import UsageError
from optimist.causal_lm import WEIGHTS_FILE
from optimist.model import lora
from optimist.model.loading import open_file, open_weights
from optimist.model.native import families, naming
from optimist.model.native.config import Config, make_config, saved_fields, source_config
from optimist.model.state_dict import ADAPTER_WEIGHTS_FILE, LazyStateDict, WeightSource
from optimist.model.weights import CPU, empty_model, load_as_trained


@dataclasses.dataclass(frozen=True)
class MergedModel:
    """The full model, with any adapter added in fp32 and the sum rounded to the export's dtype."""

    config: Config
    weights: dict[str, Tensor]

    @classmethod
    def from_checkpoint(cls, folder: Path, dtype: torch.dtype, base: str | None) -> "MergedModel":
        stored, config = open_weights(folder, base), make_config(saved_fields(folder))
        weights = {name: stored.read(name).to(dtype) for name in stored.shapes}
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise UsageError(f"some weights are not finite as {dtype}. Try --dtype bfloat16 or float32.")
        if config.tie_embeddings:
            weights["lm_head.weight"] = weights["transformer.wte.weight"]
        return cls(config, weights)

    @torch.no_grad()
    def max_logit_difference(self, folder: Path, base: str | None, ids: list[int]) -> tuple[float, float]:
        """Returns the largest difference from the trained model's logits, and the range of those logits."""
        inputs = torch.tensor([ids[: self.config.block_size]])
        expected = load_as_trained(folder, inputs.size(1), CPU, base=base)(inputs)
        merged = LazyStateDict(folder, {k: v.shape for k, v in self.weights.items()}, self.weights.__getitem__)
        model = empty_model(self.config, inputs.size(1), WeightSource(merged))
        model.materialize(0, CPU, torch.float32)
        return (model.eval()(inputs) - expected).abs().max().item(), (expected.max() - expected.min()).item()

    def save_for_litgpt(self, target: Path, source: dict[str, Any]) -> None:
        self.config.save(target, source)
        torch.save(self.weights, target / WEIGHTS_FILE)

    def save_for_transformers(self, target: Path, definition: dict[str, Any]) -> None:
        tied = self.config.tie_embeddings
        weights = {name: weight for name, weight in self.weights.items() if not (tied and name == "lm_head.weight")}
        dtype = str(self.weights["lm_head.weight"].dtype).removeprefix("torch.")
        write_json(target / "config.json", definition | dict(tie_word_embeddings=tied, torch_dtype=dtype, dtype=dtype))
        converted = naming.to_transformers(definition["model_type"], self.config, weights)
        _save_safetensors(converted, target / "model.safetensors")


def transformers_config(folder: Path) -> dict[str, Any]:
    definition = families.to_transformers(make_config(saved_fields(folder))) or source_config(folder)
    if definition.get("model_type") not in naming.EXPORTABLE:
        raise UsageError(
            f"no transformers class is known to match the model in {folder}. A Llama, GPT-NeoX, GPT-2 or "
            "OPT can be exported at any size, and others if they came from Hugging Face. --format litgpt takes any."
        )
    return definition


def save_for_peft(folder: Path, target: Path, adapter: lora.Adapter, base_name: str, dtype: torch.dtype) -> None:
    """Separate Q, K and V layers each get their own LoRA factors. A fused QKV layer gets one pair of higher rank."""
    config, model_type = make_config(saved_fields(folder)), transformers_config(folder)["model_type"]
    model_type = source_config(folder).get("model_type", model_type)  # the adapter must name the base's own layers
    if model_type not in naming.EXPORTABLE:
        raise UsageError(f"the names of a {model_type}'s layers are not known. Export it merged.")
    stored, args = open_file(folder, ADAPTER_WEIGHTS_FILE), adapter.lora
    tensors, ranks = {}, {}
    for layer in (name.removesuffix(".lora_A") for name in stored.shapes if name.endswith(".lora_A")):
        down, up = stored.read(f"{layer}.lora_A"), stored.read(f"{layer}.lora_B")
        parts = lora.parts_of(layer, len(up), config, args)
        ups = _convert_lora_b(model_type, config, layer, lora.padded(up, parts))
        used = _convert_lora_b(model_type, config, layer, lora.padded(torch.ones_like(up), parts))
        for module in (module for module in ups if used[module].any()):
            columns = used[module].any(0).bool()
            tensors[f"base_model.model.{module}.lora_A.weight"] = down[columns].to(dtype)
            tensors[f"base_model.model.{module}.lora_B.weight"] = ups[module][:, columns].to(dtype)
            ranks[module] = int(columns.sum())
    other_ranks = {re.escape(module): rank for module, rank in ranks.items() if rank != args.r}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "target_modules": list(ranks),
        "r": args.r,
        "lora_alpha": args.alpha,
        "lora_dropout": args.dropout,
        "rank_pattern": other_ranks,
        "alpha_pattern": {module: args.alpha * rank / args.r for module, rank in other_ranks.items()},
        "fan_in_fan_out": model_type == "gpt2",
        "inference_mode": True,
    }
    write_json(target / "adapter_config.json", settings)
    _save_safetensors(tensors, target / "adapter_model.safetensors")


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _convert_lora_b(model_type: str, config: Config, layer: str, up: Tensor) -> dict[str, Tensor]:
    """LoRA's B matrix has the same rows as its layer's weight, so it converts the same way."""
    name = f"{layer}.weight"
    try:
        converted = naming.to_transformers(model_type, config, {name: up})
    except KeyError as error:
        raise UsageError(f"transformers fuses {layer} with another layer. Export the adapter merged.") from error
    transposed = naming.is_transposed(model_type, name, up)
    return {key.removesuffix(".weight"): value.T if transposed else value for key, value in converted.items()}


def _save_safetensors(tensors: dict[str, Tensor], path: Path) -> None:
    # safetensors refuses tensors that share memory, as the parts of a split do.
    for name, tensor in tensors.items():
        owns_storage = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        tensors[name] = tensor if owns_storage else tensor.clone(memory_format=torch.contiguous_format)
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors creates the file with mode 0600
