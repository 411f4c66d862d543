"""A checkpoint's weights, read one at a time. An adapter's checkpoint reads as the merged model."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from args import UsageError
from optimist.model import lora, quantization
from optimist.model.config import make_config, saved_fields
from optimist.model.finding import find_checkpoint
from optimist.model.tensor_files import ADAPTER_WEIGHTS_FILE, WEIGHTS_FILE, load_tensors
from optimist.shard_files import ShardFiles, holds_shards


@dataclass(frozen=True)
class Stored:
    folder: Path
    shapes: dict[str, torch.Size]
    read: Callable[[str], Tensor]
    parts: tuple["Stored", ...] = ()
    """What it is merged from."""

    def check_fits(self, wanted: dict[str, torch.Size]) -> None:
        for name in sorted({*self.shapes, *wanted}):
            found = tuple(self.shapes[name]) if name in self.shapes else "missing"
            needed = tuple(wanted[name]) if name in wanted else "no such tensor"
            if found != needed:
                raise UsageError(
                    f"the weights in {self.folder} do not fit this model: {name} is {found}, for {needed}."
                )

    def is_tied(self) -> bool:
        return self.read("lm_head.weight").equal(self.read("transformer.wte.weight"))

    def fingerprint(self) -> str:
        """Of a few values of every tensor: enough to tell two models apart, without reading either whole."""
        digest = hashlib.sha256("".join(part.fingerprint() for part in self.parts).encode())
        for name in () if self.parts else sorted(self.shapes):  # a merge rounds differently on another machine
            values = self.read(name).flatten()
            digest.update(name.encode() + values[:: max(1, len(values) // 61)].float().numpy().tobytes())
        return digest.hexdigest()[:24]


def open_file(folder: Path, name: str) -> Stored:
    """The tensors of that file or, where a sharded run wrote the folder, of its shards."""
    path = folder / name
    if not path.exists() and holds_shards(folder):
        shards = ShardFiles(folder)
        return Stored(folder, shards.weight_shapes(), shards.weight)
    weights = {name.removeprefix("_orig_mod."): tensor for name, tensor in load_tensors(path).items()}
    if any(".attn.attn." in name for name in weights):  # its rows are in another order
        raise UsageError(f"{path} is in litgpt's old layout. Convert or download it again with today's litgpt.")
    return Stored(folder, {name: tensor.shape for name, tensor in weights.items()}, weights.__getitem__)


def open_weights(folder: Path, base: str | None = None) -> Stored:
    """The whole model. A 4-bit base is rounded as it was in training, and the adapter is added to that in fp32."""
    if (adapter := lora.Adapter.saved_in(folder)) is None:
        return open_file(folder, WEIGHTS_FILE)
    frozen, factors = open_base(folder, adapter, base), open_file(folder, ADAPTER_WEIGHTS_FILE)
    config, args = make_config(saved_fields(folder)), adapter.lora

    def merged(name: str) -> Tensor:
        weight, layer = frozen.read(name), name.removesuffix(".weight")
        if adapter.quantize and quantization.applies_to(name, weight):
            weight = quantization.rounded(weight, adapter.quantize)
        if f"{layer}.lora_A" not in factors.shapes:
            return weight
        up = lora.padded(factors.read(f"{layer}.lora_B"), lora.parts_of(layer, len(weight), config, args))
        return torch.addmm(
            weight.float(), up.float(), factors.read(f"{layer}.lora_A").float(), alpha=args.alpha / args.r
        )

    return Stored(folder, frozen.shapes, merged, (frozen, factors))


def open_base(folder: Path, adapter: lora.Adapter, name: str | None = None) -> Stored:
    """The model that the adapter in `folder` was trained on. `name` is where it is now."""
    try:
        found = find_checkpoint(name or adapter.base, "its base", model_name=saved_fields(folder).get("name"))
    except UsageError as error:
        raise UsageError(f"{folder} is an adapter, and needs {error} If it has moved, see --base.") from error
    base = None if found.resolve() == folder.resolve() else open_weights(found)
    if base is None or base.fingerprint() != adapter.base_fingerprint:
        raise UsageError(f"{folder} is an adapter for other weights than those now in {name or adapter.base}.")
    return base
