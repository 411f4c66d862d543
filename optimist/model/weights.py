"""Builds the native model: on the meta device for training, or with its weights for use."""

from pathlib import Path

import torch

from args import UsageError
from optimist.model import lora
from optimist.model.loading import open_base, open_file, open_weights
from optimist.model.native.config import Config, make_config, saved_fields
from optimist.model.native.gpt import GPT
from optimist.model.state_dict import ADAPTER_WEIGHTS_FILE, WeightSource

CPU = torch.device("cpu")


def empty_model(config: Config, length: int, weights: WeightSource | None = None) -> GPT:
    """On the meta device, where it takes no memory, for sequences of up to `length` tokens."""
    with torch.device("meta"):
        model = GPT(config)
        model.max_seq_length = length
    model.weight_source = weights or WeightSource()
    return model


def build_model(config: Config, length: int, seed: int, checkpoint: Path | None = None) -> GPT:
    """In fp32 on the CPU, initialized from the seed or loaded from a checkpoint. An adapter is merged into it."""
    model = empty_model(config, length, WeightSource(open_weights(checkpoint) if checkpoint else None))
    model.materialize(seed, CPU, torch.float32)
    model.weight_source = WeightSource()  # releases the files
    return model


def load_as_trained(
    folder: Path, length: int, device: torch.device, dtype: torch.dtype = torch.float32, base: str | None = None
) -> GPT:
    """In evaluation mode, with an adapter unmerged and its base quantized as in training. `base` is where that is."""
    model, adapter = empty_model(make_config(saved_fields(folder)), length), lora.Adapter.from_checkpoint(folder)
    if adapter:
        lora.add_adapters(model, adapter.lora)
        factors = open_file(folder, ADAPTER_WEIGHTS_FILE)
        model.weight_source = WeightSource(open_base(folder, adapter, base), factors, adapter.quantize)
    elif base:
        raise UsageError(f"--base cannot apply: {folder} is a full model, not an adapter.")
    else:
        model.weight_source = WeightSource(open_weights(folder))
    model.materialize(0, device, dtype)
    model.weight_source = WeightSource()  # releases the files
    return model.to(device, dtype).eval()
