"""Adds up LoRA adapters in peft's format: B₁A₁ + B₂A₂ is [B₁ B₂] times A₁ stacked on A₂, of a higher rank."""

from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from optimist.model.adapters.lora import PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE, Adapter
from optimist.model.loading.state_dict import load_tensors, save_safetensors
from optimist.utils import files

_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
_ROWS = ".token_adapter.trainable_tokens_delta"


class CannotStackError(Exception):
    pass


def stack_adapters(adapters: list[tuple[Adapter, Path]], target: Path) -> None:
    """Each comes with the folder that it has been written to, and the last that was trained is first."""
    if len(adapters) == 1:
        for name in (PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE):
            (adapters[0][1] / name).replace(target / name)
        return
    factors: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    rows: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for adapter, folder in reversed(adapters):
        settings, tensors = files.read_json(folder / PEFT_CONFIG_FILE), load_tensors(folder / PEFT_WEIGHTS_FILE)
        if settings.get("target_parameters") or not all(name.endswith((_DOWN, _UP, _ROWS)) for name in tensors):
            raise CannotStackError
        for name, tensor in tensors.items():
            if name.endswith(_ROWS):  # these replace rows, so the later adapter's count
                rows[_layer(name, _ROWS)] |= dict(zip(sorted(adapter.tokens), tensor, strict=False))
            elif name.endswith(_DOWN):
                up = tensors[name.removesuffix(_DOWN) + _UP] * (adapter.lora.alpha or 0) / adapter.lora.r
                factors[_layer(name, _DOWN)].append((tensor, up))

    # Servers such as vLLM take one rank for all layers, so the lower ones are padded.
    rank = max(sum(len(down) for down, _ in pairs) for pairs in factors.values())
    stacked = {f"{_PREFIX}{layer}{_ROWS}": torch.stack([own[i] for i in sorted(own)]) for layer, own in rows.items()}
    for layer, pairs in factors.items():
        if len({len(up) for _, up in pairs}) > 1:  # a head that has grown
            raise CannotStackError
        down, up = torch.cat([down for down, _ in pairs]), torch.cat([up for _, up in pairs], dim=1)
        stacked[f"{_PREFIX}{layer}{_DOWN}"] = F.pad(down, (0, 0, 0, rank - len(down)))
        stacked[f"{_PREFIX}{layer}{_UP}"] = F.pad(up, (0, rank - len(down)))
    settings |= {
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": {},
        "alpha_pattern": {},
        "target_modules": list(factors),
    }
    settings["trainable_token_indices"] = {layer: sorted(own) for layer, own in rows.items()} or None
    files.write_json(target / PEFT_CONFIG_FILE, settings)
    save_safetensors(stacked, target / PEFT_WEIGHTS_FILE)


def _layer(name: str, suffix: str) -> str:
    return name.removeprefix(_PREFIX).removesuffix(suffix)
