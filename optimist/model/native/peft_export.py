"""Writes a native LoRA adapter in PEFT's format, under the names that the base has in transformers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from args import LoraArgs, UsageError
from optimist.model.adapters import lora
from optimist.model.hf.config import empty_base
from optimist.model.loading.state_dict import LazyStateDict, save_safetensors
from optimist.model.loading.text_model import text_model
from optimist.model.native import families, naming
from optimist.model.native.config import SOURCE_CONFIG_FILE, Config, source_config
from optimist.storage import hub
from optimist.utils import files


@dataclass(frozen=True)
class _Factors:
    """LoRA's A and B for one module, named as in the base's published checkpoint."""

    module: str
    down: Tensor
    up: Tensor


def save_for_peft(config: Config, stored: LazyStateDict, target: Path, adapter: lora.Adapter, base_name: str) -> None:
    """Layers that transformers keeps apart each get their own factors. Those it fuses get one pair of higher rank."""
    folder = stored.folder
    args = adapter.lora
    definition = _base_definition(folder, Path(base_name), config)
    model_type = _text_model_type(definition)
    if model_type not in naming.EXPORTABLE:
        raise UsageError(f"no transformers class is known to match the model in {folder}. Use --format litgpt.")
    if config.n_expert and args.mlp:
        raise UsageError(
            "transformers fuses a layer's experts, so peft cannot load the adapters that lora.mlp gave them and their "
            "router. Export the adapter merged, without --format peft."
        )
    base = empty_base(definition)
    modules = _module_names(base, model_type, config)
    tensors, ranks = {}, {}
    for factors in _convert(model_type, config, args, stored):
        module, up = factors.module, factors.up
        module = next(
            (new + module.removeprefix(old) for old, new in modules.items() if module.startswith(old)), module
        )
        if base.get_submodule(module) is base.get_output_embeddings():  # it may have rows that litgpt's config omits
            up = F.pad(up, (0, 0, 0, max(0, base.get_output_embeddings().out_features - len(up))))
        tensors[f"base_model.model.{module}.lora_A.weight"] = factors.down.float().contiguous()
        tensors[f"base_model.model.{module}.lora_B.weight"] = up.float().contiguous()
        ranks[module] = len(factors.down)

    repository, revision = hub.split_revision(base_name)
    other_ranks = {re.escape(module): rank for module, rank in ranks.items() if rank != args.r}
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repository,
        "revision": revision,
        "target_modules": list(ranks),
        "r": args.r,
        "lora_alpha": args.alpha,
        "lora_dropout": args.dropout,
        "rank_pattern": other_ranks,
        "alpha_pattern": {module: args.alpha * rank / args.r for module, rank in other_ranks.items()},
        "fan_in_fan_out": model_type == "gpt2",
        "inference_mode": True,
    }
    paths = {module: path for path, module in base.named_modules()}
    for layer, table in (("transformer.wte", base.get_input_embeddings()), ("lm_head", base.get_output_embeddings())):
        if f"{layer}.lora_rows" in stored.shapes:
            settings.setdefault("trainable_token_indices", {})[paths[table]] = sorted(adapter.tokens)
            rows = stored.read(f"{layer}.lora_rows").float()
            tensors[f"base_model.model.{paths[table]}.token_adapter.trainable_tokens_delta"] = rows
    files.write_json(target / lora.PEFT_CONFIG_FILE, settings)
    save_safetensors(tensors, target / lora.PEFT_WEIGHTS_FILE)


def _base_definition(folder: Path, base: Path, config: Config) -> dict[str, Any]:
    """The config.json of the model that peft will be given. For a checkpoint, that is its export. Empty if unknown."""
    source = source_config(base) or source_config(folder)
    if source and not (base / SOURCE_CONFIG_FILE).exists():
        return source
    return families.to_transformers(config, _text_model_type(source)) or {}


def _text_model_type(definition: dict[str, Any]) -> str:
    return str(text_model(definition).get("model_type"))


def _module_names(base: Any, model_type: str, config: Config) -> dict[str, str]:
    """Maps the starts of published names to the loaded model's: a text tower is nested, and a head may be renamed."""
    names = {module: name for name, module in base.named_modules()}
    (embedding,), (head,) = (
        naming.transformers_names(model_type, config, f"{layer}.weight") for layer in ("transformer.wte", "lm_head")
    )
    return {
        head.removesuffix(".weight"): names[base.get_output_embeddings()],
        embedding.rsplit(".", 2)[0]: names[base.get_input_embeddings()].rpartition(".")[0],
    }


def _convert(model_type: str, config: Config, args: LoraArgs, stored: LazyStateDict) -> Iterator[_Factors]:
    """B has the same rows as its layer's weight, so it converts the same way. A keeps the rows that B then uses."""
    groups = defaultdict(list)
    for layer in (name.removesuffix(".lora_A") for name in stored.shapes if name.endswith(".lora_A")):
        groups[naming.transformers_names(model_type, config, f"{layer}.weight")].append(layer)
    for layers in groups.values():
        down = torch.cat([stored.read(f"{layer}.lora_A") for layer in layers])
        ups = {layer: stored.read(f"{layer}.lora_B") for layer in layers}
        masks = _convert_ups(model_type, config, args, {layer: torch.ones_like(up) for layer, up in ups.items()})
        for module, up in _convert_ups(model_type, config, args, ups).items():
            columns = masks[module].bool().any(0)
            if columns.any():
                yield _Factors(module, down[columns], up[:, columns])


def _convert_ups(model_type: str, config: Config, args: LoraArgs, ups: dict[str, Tensor]) -> dict[str, Tensor]:
    """Converts the B matrices of layers that transformers fuses, each with a column for every row of their A's."""
    padded = [lora.padded(up, lora.parts_of(layer, len(up), config, args)) for layer, up in ups.items()]
    widened = torch.block_diag(*padded).split([len(up) for up in padded])
    weights = {f"{layer}.weight": up for layer, up in zip(ups, widened, strict=True)}
    transposed = any(naming.is_transposed(model_type, name, up) for name, up in weights.items())
    converted = naming.to_transformers(model_type, config, weights)
    return {name.removesuffix(".weight"): up.T if transposed else up for name, up in converted.items()}
