"""Low-rank adapters (Hu et al., 2021): y = W x + (alpha / r) B A x, with litgpt's layers and names."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import litgpt.lora
import numpy as np
import torch
import torch.nn.functional as F
import yaml
from torch import Tensor, nn

from args import FinetuneArgs, LoraArgs, RunArgs, UsageError
from optimist.causal_lm import to_device
from optimist.kernels.loss import LinearWeights
from optimist.model.adapters.quantization import METHODS
from optimist.model.native.config import Config
from optimist.utils.seeds import derive_seed

ADAPTER_FILE = "adapter.yaml"
PEFT_CONFIG_FILE = "adapter_config.json"
PEFT_WEIGHTS_FILE = "adapter_model.safetensors"
STORED_LORA_KEYS = ("r", "alpha", "dropout", "query", "key", "value", "projection", "mlp", "head")


@dataclass(frozen=True)
class Adapter:
    """What it takes to use an adapter's weights: the content of adapter.yaml."""

    lora: LoraArgs
    quantize: str | None
    base: str
    """A folder's absolute path, or a Hugging Face name with its commit."""
    base_fingerprint: str
    tokens: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """The ids whose rows it trains, each with the ids that spelled it before if it is new."""
    peft: Mapping[str, Any] | None = None
    """On the transformers backend, the fields of peft's `LoraConfig`."""

    def save(self, folder: Path) -> None:
        lora = {key: getattr(self.lora, key) for key in STORED_LORA_KEYS}
        stored: dict[str, Any] = {
            "lora": lora,
            "quantize": self.quantize,
            "base": self.base,
            "base_fingerprint": self.base_fingerprint,
        }
        stored |= {key: value for key, value in (("tokens", self.tokens), ("peft", self.peft)) if value}
        (folder / ADAPTER_FILE).write_text(yaml.safe_dump(stored, allow_unicode=True), encoding="utf-8")

    @classmethod
    def from_checkpoint(cls, folder: Path) -> "Adapter | None":
        try:
            stored = yaml.safe_load((folder / ADAPTER_FILE).read_text(encoding="utf-8"))
            if stored["quantize"] not in (None, *METHODS):
                raise ValueError(f"there is no quantization {stored['quantize']!r}")
            base = str(stored["base"]), stored["base_fingerprint"]
            return cls(
                LoraArgs(**stored["lora"]), stored["quantize"], *base, stored.get("tokens", {}), stored.get("peft")
            )
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
            raise UsageError(f"cannot read {folder / ADAPTER_FILE}: {error}") from error


def method_identity(args: RunArgs, model: nn.Module) -> dict[str, Any]:
    """What a resumed run must share with its checkpoint, besides the model and the data."""
    if not (args.lora.r or isinstance(args, FinetuneArgs)):
        return {}
    lora = {key: getattr(args.lora, key) for key in STORED_LORA_KEYS if key != "dropout"}
    return {
        "method": {"lora": lora if args.lora.r else None, "quantize": args.quantize},
        "base model": model.adapter.base_fingerprint if args.lora.r else None,  # type: ignore[union-attr]
    }


class LoRALinear(litgpt.lora.LoRALinear):
    """A linear layer and its adapter. Stacked Q, K and V have a pair of factors each, stacked as litgpt does."""

    def __init__(self, linear: nn.Linear, args: LoraArgs, parts: list[tuple[int, bool]]) -> None:
        litgpt.lora.LoRALayer.__init__(self, args.r, args.alpha, args.dropout)
        self.linear = linear
        self.parts = parts
        self.scaling = args.alpha / args.r
        heights = [rows for rows, is_adapted in parts if is_adapted]
        self.lora_A = nn.Parameter(linear.weight.new_empty(args.r * len(heights), linear.in_features))
        self.lora_B = nn.Parameter(linear.weight.new_empty(sum(heights), args.r))

    def forward(self, x: Tensor) -> Tensor:
        # litgpt's convolves, and scatters its result into zeros. One product with a padded B is faster.
        y = self.linear(x)
        return torch.addmm(y.flatten(0, -2), self._down(x).flatten(0, -2), padded(self.lora_B, self.parts).T).view_as(y)

    def as_one_product(self, x: Tensor) -> tuple[Tensor, LinearWeights]:
        """[W B] and [x, s A x], for the fused loss."""
        weight = torch.cat([self.linear.weight, self.lora_B], dim=1)
        return torch.cat([x, self._down(x)], dim=-1), LinearWeights(weight, self.linear.bias)

    def _down(self, x: Tensor) -> Tensor:
        return F.linear(self.lora_dropout(x), self.lora_A) * self.scaling


class HeadWithRows(nn.Module):
    """A frozen head, of which a few rows are replaced by trained ones: its own, or those of a tied embedding."""

    def __init__(self, linear: nn.Linear, ids: list[int], tied_to: nn.Module | None) -> None:
        super().__init__()
        self.linear, self.ids = linear, np.array(ids)
        if tied_to is None:
            self.lora_rows = nn.Parameter(linear.weight.new_empty(len(ids), linear.in_features))
        self._owner = [tied_to or self]  # in a list, so that it is no submodule

    def forward(self, x: Tensor) -> Tensor:
        logits = self.linear(x)
        return logits.index_add(-1, to_device(self.ids, x.device), self._change(x).to(logits.dtype))

    def as_one_product(self, x: Tensor) -> tuple[Tensor, LinearWeights]:
        """[W E] and [x, change], where E has a one in each row to change. So the loss forms no gradient for W."""
        selector = torch.arange(self.linear.out_features, device=x.device)[:, None] == to_device(self.ids, x.device)
        weight = torch.cat([self.linear.weight, selector.to(self.linear.weight.dtype)], dim=1)
        return torch.cat([x, self._change(x)], dim=-1), LinearWeights(weight, self.linear.bias)

    def _change(self, x: Tensor) -> Tensor:
        return F.linear(x, self._owner[0].lora_rows - self.linear.weight[to_device(self.ids, x.device)])  # type: ignore[operator]


def _replace_rows(ids: list[int], embedding: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    is_replaced, row = (inputs[0][..., None] == to_device(np.array(ids), output.device)).max(-1)
    return torch.where(is_replaced[..., None], F.embedding(row, embedding.lora_rows), output)


def initial_factor(name: str, shape: torch.Size, seed: int) -> Tensor:
    """As litgpt and PEFT do. B is zero, so training starts from the base."""
    bound = shape[1] ** -0.5 if "lora_A" in name else 0.0
    generator = torch.Generator().manual_seed(derive_seed(f"{seed} {name}"))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def parts_of(layer: str, rows: int, config: Config, args: LoraArgs) -> list[tuple[int, bool]]:
    """The heights of the matrices that a layer stacks, and whether each is adapted."""
    if layer.endswith(".attn.qkv"):
        return list(zip(config.qkv_rows(), (args.query, args.key, args.value), strict=True))
    if layer.endswith(".attn.proj"):
        return [(rows, args.projection)]
    return [(rows, args.head if layer == "lm_head" else args.mlp and ".mlp." in layer)]


def padded(up: Tensor, parts: list[tuple[int, bool]]) -> Tensor:
    """B with a row for each of the layer's and a column for each of A's rows, so that the change is B A."""
    if len(parts) == 1:
        return up
    blocks = iter(up.split([rows for rows, is_adapted in parts if is_adapted]))
    return torch.block_diag(*(next(blocks) if is_adapted else up.new_zeros(rows, 0) for rows, is_adapted in parts))


def add_adapters(model: Any, args: LoraArgs, token_ids: Sequence[int] = ()) -> None:
    """Freezes the model, wraps the layers that `args` names, and gives those tokens trainable rows."""
    model.requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            parts = parts_of(name, layer.out_features, model.config, args)
            if any(is_adapted for _, is_adapted in parts):
                model.set_submodule(name, LoRALinear(layer, args, parts))
    if ids := list(token_ids):
        embedding = model.transformer.wte
        embedding.lora_rows = nn.Parameter(embedding.weight.new_empty(len(ids), embedding.embedding_dim))
        embedding.register_forward_hook(partial(_replace_rows, ids))
        if not args.head:  # an adapter on the head already changes its rows
            model.lm_head = HeadWithRows(model.lm_head, ids, embedding if model.config.tie_embeddings else None)


def has_new_adapter(model: Any) -> bool:
    """Whether all that a model trains is factors that start at zero. Ask before its weights are loaded."""
    adapter = getattr(model, "adapter", None)
    return adapter is not None and not adapter.tokens and model.weight_source.adapter is None


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """Scales the factors' product by 0, in our layers and in peft's. peft's own switch would freeze the parameters."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_A")]
    scalings = [layer.scaling for layer in layers]
    for layer in layers:
        layer.scaling = dict.fromkeys(layer.scaling, 0.0) if isinstance(layer.scaling, dict) else 0.0
    try:
        yield
    finally:
        for layer, scaling in zip(layers, scalings, strict=True):
            layer.scaling = scaling


def is_adapter(name: str) -> bool:
    return "lora_" in name


def base_name(name: str) -> str:
    """A weight's name in the model without adapters."""
    return name.replace(".linear.", ".")
