"""Reads PEFT's adapter files, on the transformers backend."""

import dataclasses
import json
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from args import LoraArgs, UsageError
from optimist.model.adapters.lora import Adapter
from optimist.model.hf.adapters import import_peft
from optimist.model.hf.config import refusing
from optimist.model.hf.export import PREFIX, is_text_tower
from optimist.model.hf.network import OTHER_TOWERS, replace_parameters
from optimist.model.hf.spec import TransformersSpec
from optimist.model.loading.state_dict import LazyStateDict, WeightSource

_DECODER = re.compile(r"(model\.(language|text)_model|language_model\.model)\.")
_DESCRIPTIVE_KEYS = ("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode")


class ReadAdapter(NamedTuple):
    spec: TransformersSpec
    lora: LoraArgs
    settings: dict[str, Any]
    tensors: dict[str, Tensor]
    """By parameter name."""
    warnings: list[str]


def read_adapter(
    settings: dict[str, Any], tensors: dict[str, Tensor], spec: TransformersSpec, base: LazyStateDict
) -> ReadAdapter:
    """`settings` and `tensors` are the content of its two files."""
    peft = import_peft()
    warnings: list[str] = []
    settings = {key: value for key, value in settings.items() if key not in _DESCRIPTIVE_KEYS}
    if is_text_tower(spec.origin.config, spec):
        settings, tensors, warnings = _for_the_decoder(settings, tensors)
    network = spec.empty_network()
    paths = {module: path for path, module in network.named_modules()}
    embedding, head = paths[network.get_input_embeddings()], paths[network.get_output_embeddings()]
    tables = [name for name in tensors if re.fullmatch(rf"{PREFIX}({embedding}|{head})\.(base_layer\.)?weight", name)]
    spec = spec.with_vocabulary(max((len(tensors[name]) for name in tables), default=0))
    # peft lets an adapter or a copy change one of two tied layers alone. A merged model must then be untied.
    changed = (f"{PREFIX}{path}.lora_" for path in (embedding, head))
    copies_a_table = any(path.endswith(tuple(settings.get("modules_to_save") or ())) for path in (embedding, head))
    if (copies_a_table or any(map("\n".join(tensors).count, changed))) and not settings.get("ensure_weight_tying"):
        spec = spec.amended({}, tie_embeddings=False)

    lora = LoraArgs(settings.get("r", 8), settings.get("lora_alpha", 8), settings.get("lora_dropout", 0.0), query=True)
    lora = dataclasses.replace(lora, **lora.block_targets())  # only `settings` says what it really adapts
    model = spec.build(1, WeightSource(), Adapter(lora, None, "", "", peft=settings))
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
    return ReadAdapter(spec, lora, settings, loaded, warnings)


def _for_the_decoder(
    settings: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor], list[str]]:
    kept = {_DECODER.sub("model.", name, 1): tensors[name] for name in tensors if not OTHER_TOWERS.search(name)}
    settings = json.loads(_DECODER.sub("model.", json.dumps(settings)))
    if isinstance(settings.get("target_modules"), str):  # a pattern for the whole model's names
        settings["target_modules"] = [name.partition(".lora_A")[0][len(PREFIX) :] for name in kept if ".lora_A" in name]
    warnings = ["only the text model is loaded, so the adapter's other layers are left out."]
    return settings, kept, warnings if len(kept) < len(tensors) else []
