"""Writes a model of the transformers backend for transformers, or its adapter for peft."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from args import UsageError
from optimist.model.adapters.lora import PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE
from optimist.model.hf.adapters import import_peft
from optimist.model.hf.config import empty_base, quiet, refusing
from optimist.model.hf.model import TransformersLM
from optimist.model.loading.state_dict import LazyStateDict, save_safetensors
from optimist.storage import hub
from optimist.utils import files

PREFIX = "base_model.model."


def write_config(network: Any, source: Mapping[str, Any], dtype: torch.dtype, target: Path) -> None:
    """As `save_pretrained` would. `source` is its config.json."""
    network.config.dtype = str(dtype).removeprefix("torch.")
    network.config.architectures = [type(network).__name__]
    with quiet():
        network.config.save_pretrained(target)
    if "text_config" in source and network.config.model_type != source["model_type"]:
        # transformers finds this decoder's class only through the multimodal model's config.
        whole = {**source, "text_config": network.config.to_dict(), "dtype": network.config.dtype}
        files.write_json(target / "config.json", whole)


def stored_tensors(network: Any, weights: LazyStateDict) -> Iterator[tuple[str, Tensor]]:
    """Under the names and in the layout that `save_pretrained` gives them, which needs them all in memory."""
    left_out = [*network.all_tied_weights_keys, *(network._keys_to_ignore_on_save or ())]
    for tensors in weights.without(left_out).in_groups():
        with quiet():
            converted = revert_weight_conversion(network, tensors)
        yield from converted.items()


def write_adapter(
    model: TransformersLM, stored: LazyStateDict, base_name: str, base_config: dict, target: Path
) -> None:
    """`model` may be on the meta device: the tensors are those of `stored`. `base_config` is the base's config.json."""
    if base_config.get("rescale_every"):
        raise UsageError(
            "RWKV rescales its own weights for inference, and not an adapter's. Export the adapter merged."
        )
    peft = import_peft()
    repository, revision = hub.split_revision(base_name)
    state = {PREFIX + name: tensor for name, tensor in model.state_dict().items()}
    state |= {PREFIX + name: stored.read(name).float() for name in stored.shapes}
    with refusing("peft cannot save the adapter"):
        tensors = peft.get_peft_model_state_dict(model.peft_model, state, save_embedding_layers=False)
        model.peft_model.peft_config["default"].save_pretrained(target)
    tensors = {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}
    tensors |= {PREFIX + name: state[PREFIX + name] for name in stored.shapes if name in model.base_names}
    # peft shortens a long list of targets to suffixes, which it may then take for fused experts when it loads them.
    settings = files.read_json(target / PEFT_CONFIG_FILE) | dict(model.adapter.peft or {} if model.adapter else {})
    settings |= {"base_model_name_or_path": repository, "revision": revision, "inference_mode": True}
    if is_text_tower(base_config, model.spec):  # the decoder may be nested in the model that peft is given
        base = empty_base(base_config)
        embedding = next(path for path, module in base.named_modules() if module is base.get_input_embeddings())
        decoder = embedding.rpartition(".")[0]
        layers = [name.partition(".lora_A")[0].removeprefix(PREFIX) for name in tensors if ".lora_A" in name]
        settings["target_modules"] = [path for path in layers if not path.endswith(("experts", "base_layer"))]
        settings = json.loads(json.dumps(settings).replace('"model.', f'"{decoder}.'))
        tensors = {name.replace(f"{PREFIX}model.", f"{PREFIX}{decoder}.", 1): tensors[name] for name in tensors}
    files.write_json(target / PEFT_CONFIG_FILE, settings)
    save_safetensors(tensors, target / PEFT_WEIGHTS_FILE)


def is_text_tower(base_config: dict[str, Any], spec: Any) -> bool:
    is_multimodal = "text_config" in base_config or "vision_config" in base_config
    return is_multimodal and base_config["model_type"] != spec.source["model_type"]
