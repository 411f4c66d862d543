"""Reads files of tensors without running code from them, and without copying them into memory."""

import pickle
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from args import UsageError

WEIGHTS_FILE = "lit_model.pth"
ADAPTER_WEIGHTS_FILE = "lit_model.pth.lora"


def load_tensors(path: Path) -> dict[str, Tensor]:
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
