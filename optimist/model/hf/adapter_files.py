"""Reads and writes PEFT's adapter files, and merges an adapter into its base, on the transformers backend."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from args import LoraArgs, UsageError
from optimist.model.adapters import quantization
from optimist.model.adapters.lora import PEFT_CONFIG_FILE, Adapter
from optimist.model.hf.adapters import import_peft
from optimist.model.hf.config import empty_base, refusing
from optimist.model.hf.model import TransformersLM
from optimist.model.hf.network import OTHER_TOWERS, replace_parameters
from optimist.model.hf.spec import TransformersDefinition
from optimist.model.loading.state_dict import LazyStateDict, WeightSource, on_disk, save_safetensors
from optimist.storage import hub
from optimist.utils import files

PREFIX = "base_model.model."
_DECODER = re.compile(r"(model\.(language|text)_model|language_model\.model)\.")
_DESCRIPTIVE_KEYS = ("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode")


class ReadAdapter(NamedTuple):
    definition: TransformersDefinition
    lora: LoraArgs
    settings: dict[str, Any]
    tensors: dict[str, Tensor]
    """By parameter name."""
    warnings: list[str]


def read_adapter(
    settings: dict[str, Any], tensors: dict[str, Tensor], definition: TransformersDefinition, base: LazyStateDict
) -> ReadAdapter:
    """`settings` and `tensors` are the content of its two files."""
    peft, warnings = import_peft(), list[str]()
    settings = {key: value for key, value in settings.items() if key not in _DESCRIPTIVE_KEYS}
    if _is_text_tower(definition.origin.config, definition):
        settings, tensors, warnings = _for_the_decoder(settings, tensors)
    network = definition.empty_network()
    paths = {module: path for path, module in network.named_modules()}
    embedding, head = paths[network.get_input_embeddings()], paths[network.get_output_embeddings()]
    tables = [name for name in tensors if re.fullmatch(rf"{PREFIX}({embedding}|{head})\.(base_layer\.)?weight", name)]
    definition = definition.with_vocabulary(max((len(tensors[name]) for name in tables), default=0))
    # peft lets an adapter or a copy change one of two tied layers alone. A merged model must then be untied.
    changed = (f"{PREFIX}{path}.lora_" for path in (embedding, head))
    copies_a_table = any(path.endswith(tuple(settings.get("modules_to_save") or ())) for path in (embedding, head))
    if (copies_a_table or any(map("\n".join(tensors).count, changed))) and not settings.get("ensure_weight_tying"):
        definition = definition.amended({}, tie_embeddings=False)

    lora = LoraArgs(settings.get("r", 8), settings.get("lora_alpha", 8), settings.get("lora_dropout", 0.0))
    model = definition.build(1, WeightSource(), Adapter(lora, None, "", "", peft=settings))
    params = dict(model.named_parameters())
    wanted = [name for name, param in params.items() if param.requires_grad]
    extras = [name for name in params if name in model.base_names and PREFIX + name in tensors and name not in wanted]
    empty = {params[name]: torch.full(params[name].shape, torch.nan) for name in wanted + extras}
    replace_parameters(model, empty)
    with refusing("peft cannot load the adapter"):
        report = peft.set_peft_model_state_dict(model.peft_model, tensors)
    loaded = {name: model.get_parameter(name).detach() for name in wanted + extras}
    if unexpected := [name for name in report.unexpected_keys if PREFIX + name not in tables and name not in tables]:
        raise UsageError(f"the adapter has {unexpected[0]}, for which its base has no layer.")
    if missing := [name for name, tensor in loaded.items() if tensor.isnan().any()]:
        raise UsageError(f"the adapter lacks {missing[0]}, which its adapter_config.json calls for.")
    for name in extras:  # peft may have saved a frozen table that never changed
        if loaded[name].equal(base.read(model.base_names[name]).float()):
            del loaded[name]
    return ReadAdapter(definition, lora, settings, loaded, warnings)


def write_adapter(
    model: TransformersLM, stored: LazyStateDict, base_name: str, base_config: dict, dtype: torch.dtype, target: Path
) -> None:
    """`model` may be on the meta device: the tensors are those of `stored`. `base_config` is the base's config.json."""
    if base_config.get("rescale_every"):
        raise UsageError(
            "RWKV rescales its own weights for inference, and not an adapter's. Export the adapter merged."
        )
    peft, (repository, revision) = import_peft(), hub.split_revision(base_name)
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
    if _is_text_tower(base_config, model.definition):  # the decoder may be nested in the model that peft is given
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
    replacements = {}
    for name, tensor in model.initial_weights(0):
        if not isinstance(tensors[name], torch.nn.Parameter):
            tensors[name].copy_(tensor)
            continue
        if (method := model.weight_source.quantize) and model.is_frozen_matrix(name):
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


def _is_text_tower(base_config: dict[str, Any], definition: Any) -> bool:
    is_multimodal = "text_config" in base_config or "vision_config" in base_config
    return is_multimodal and base_config["model_type"] != definition.source["model_type"]


def _for_the_decoder(
    settings: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor], list[str]]:
    kept = {_DECODER.sub("model.", name, 1): tensors[name] for name in tensors if not OTHER_TOWERS.search(name)}
    settings = json.loads(_DECODER.sub("model.", json.dumps(settings)))
    if isinstance(settings.get("target_modules"), str):  # a pattern for the whole model's names
        settings["target_modules"] = [name.partition(".lora_A")[0][len(PREFIX) :] for name in kept if ".lora_A" in name]
    warnings = ["only the text model is loaded, so the adapter's other layers are left out."]
    return settings, kept, warnings if len(kept) < len(tensors) else []
