"""Writes a model of the transformers backend for transformers, with any adapter merged, or for peft."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from args import UsageError
from optimist.model.adapters import quantization
from optimist.model.adapters.lora import PEFT_CONFIG_FILE
from optimist.model.hf.adapters import import_peft
from optimist.model.hf.config import empty_base, quiet, refusing
from optimist.model.hf.model import TransformersLM
from optimist.model.hf.network import replace_parameters
from optimist.model.loading.state_dict import LazyStateDict, on_disk, save_safetensors
from optimist.model.spec import GENERATION_FILE
from optimist.storage import hub
from optimist.utils import files

PREFIX = "base_model.model."
SHARD_SIZE = "5GB"  # safetensors copies a whole file's tensors as it writes them


def write_network(network: Any, source: Mapping[str, Any], target: Path) -> None:
    """`source` is its config.json. A generation_config.json that is already in `target` stays."""
    generation = (target / GENERATION_FILE).read_bytes() if (target / GENERATION_FILE).exists() else b"{}"
    with quiet():
        network.save_pretrained(target, max_shard_size=SHARD_SIZE)
    (target / GENERATION_FILE).write_bytes(generation)
    if "text_config" in source and network.config.model_type != source["model_type"]:
        # transformers finds this decoder's class only through the multimodal model's config.
        files.write_json(target / "config.json", {**source, "text_config": network.config.to_dict()})
    for path in target.glob("*.safetensors"):  # safetensors creates them with mode 0600
        path.chmod(target.stat().st_mode & 0o666)


def write_adapter(
    model: TransformersLM, stored: LazyStateDict, base_name: str, base_config: dict, dtype: torch.dtype, target: Path
) -> None:
    """`model` may be on the meta device: the tensors are those of `stored`. `base_config` is the base's config.json."""
    if base_config.get("rescale_every"):
        raise UsageError(
            "RWKV rescales its own weights for inference, and not an adapter's. Export the adapter merged."
        )
    peft = import_peft()
    repository, revision = hub.split_revision(base_name)
    state = {PREFIX + name: tensor for name, tensor in model.state_dict().items()}
    state |= {PREFIX + name: stored.read(name).to(dtype) for name in stored.shapes}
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
    save_safetensors(tensors, target / "adapter_model.safetensors")


@torch.no_grad()
def merged_network(model: TransformersLM, dtype: torch.dtype, scratch: Path) -> Any:
    """Uses up a model on the meta device. An adapter is added in fp32, to a 4-bit base as training rounded it."""
    tensors = model.state_dict(keep_vars=True)
    method = model.weight_source.quantize
    replacements = {}
    for name, tensor in model.initial_weights(0):
        if not isinstance(tensors[name], torch.nn.Parameter):
            tensors[name].copy_(tensor)
            continue
        if method and model.is_frozen_matrix(name, tensors[name]):
            is_transposed = isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D)
            rounded = quantization.fake_quantize(tensor.T.contiguous() if is_transposed else tensor, method)
            tensor = rounded.T.contiguous() if is_transposed else rounded
        is_adapted = model.base_names.get(name) != name
        replacements[tensors[name]] = on_disk(tensor.to(torch.float32 if is_adapted else dtype, copy=True), scratch)
    replace_parameters(model, replacements)
    network = model.network
    if model.adapter:
        with refusing("peft cannot merge the adapter"):
            network = model.peft_model.merge_and_unload()
    wider = [param for param in network.parameters() if param.dtype != dtype]
    replace_parameters(network, {param: on_disk(param.to(dtype), scratch) for param in wider})
    return network


def is_text_tower(base_config: dict[str, Any], spec: Any) -> bool:
    is_multimodal = "text_config" in base_config or "vision_config" in base_config
    return is_multimodal and base_config["model_type"] != spec.source["model_type"]
