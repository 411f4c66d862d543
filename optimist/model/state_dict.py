"""Stored weights, read one tensor at a time and without running code from their files."""

import hashlib
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from args import UsageError
from optimist.causal_lm import WEIGHTS_FILE

ADAPTER_WEIGHTS_FILE = f"{WEIGHTS_FILE}.lora"


@dataclass(frozen=True)
class LazyStateDict:
    folder: Path
    shapes: dict[str, torch.Size]
    read: Callable[[str], Tensor]
    merged_from: tuple["LazyStateDict", ...] = ()

    def check_shapes(self, expected: dict[str, torch.Size]) -> None:
        for name in sorted({*self.shapes, *expected}):
            found = tuple(self.shapes[name]) if name in self.shapes else "missing"
            needed = tuple(expected[name]) if name in expected else "no such tensor"
            if found != needed:
                raise UsageError(
                    f"the weights in {self.folder} do not fit this model: {name} is {found}, and it expects {needed}."
                )

    def is_tied(self) -> bool:
        return self.read("lm_head.weight").equal(self.read("transformer.wte.weight"))

    def fingerprint(self) -> str:
        """A hash of a few values of every tensor: enough to tell two models apart without reading all of either."""
        digest = hashlib.sha256("".join(part.fingerprint() for part in self.merged_from).encode())
        if not self.merged_from:  # a merge rounds differently on another machine
            for name in sorted(self.shapes):
                values = self.read(name).flatten()
                digest.update(name.encode() + values[:: max(1, len(values) // 61)].float().numpy().tobytes())
        return digest.hexdigest()[:24]


@dataclass(frozen=True)
class WeightSource:
    """Where a model's weights come from. Those that are not stored are initialized from the seed."""

    weights: LazyStateDict | None = None
    adapter: LazyStateDict | None = None
    quantize: str | None = None


def load_tensors(path: Path) -> dict[str, Tensor]:
    """Memory-mapped where the format allows it."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        weights = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        weights = weights.get("model", weights)  # litgpt's training checkpoints
        return {name: tensor.detach() for name, tensor in weights.items()}
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} holds more than tensors, and loading it would run code. Save the weights alone."
        ) from error
    except (OSError, RuntimeError, EOFError, ValueError, AttributeError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read the weights in {path}: {error}") from error
