"""Stored weights, read one tensor at a time and without running code from their files."""

import hashlib
import pickle
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from args import UsageError
from optimist.causal_lm import WEIGHTS_FILE
from optimist.model.loading.mapped import MappedPages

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

    def in_groups(self) -> Iterator[dict[str, Tensor]]:
        """Each block's tensors, and those outside the blocks. A format may fuse or split tensors within a block."""
        groups = defaultdict(list)
        for name in self.shapes:
            block = re.match(r".*?\.\d+\.", name)
            groups[block[0] if block else ""].append(name)
        return ({name: self.read(name) for name in names} for names in groups.values())

    def without(self, names: Collection[str]) -> "LazyStateDict":
        return replace(self, shapes={name: shape for name, shape in self.shapes.items() if name not in names})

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
    """Where a model's weights come from. Those that are not stored are initialized from the seed.

    `tokens` has the id of each token that the run adds, and the ids that spelled it before.
    """

    weights: LazyStateDict | None = None
    adapter: LazyStateDict | None = None
    quantize: str | None = None
    tokens: Mapping[int, Sequence[int]] = field(default_factory=dict)

    def released(self) -> "WeightSource":
        """Without the mapped files, whose pages would count as the process's memory."""
        return WeightSource(quantize=self.quantize)


def as_lazy(folder: Path, tensors: Mapping[str, Tensor]) -> LazyStateDict:
    """What it reads must not be changed in place."""
    pages = MappedPages(tensors.values())

    def read(name: str) -> Tensor:
        pages.drop()
        return tensors[name]

    return LazyStateDict(folder, {name: tensor.shape for name, tensor in tensors.items()}, read)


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


def save_safetensors(tensors: dict[str, Tensor], path: Path) -> None:
    # safetensors refuses tensors that share memory, as the parts of a split do.
    for name, tensor in tensors.items():
        owns_storage = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        tensors[name] = tensor if owns_storage else tensor.clone(memory_format=torch.contiguous_format)
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors creates the file with mode 0600
