"""Gives a model its weights: drawn afresh, or from a checkpoint."""

import contextlib
import hashlib
import io
import math
import pickle
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from args import UsageError
from optimist import console, files, hub
from optimist.model.config import CONFIG_FILE, Config, named_fields
from optimist.model.gpt import GPT
from optimist.shard_files import ShardFiles, holds_shards

WEIGHTS_FILE = "lit_model.pth"
CONVERSION_VERSION = 1


def build_model(config: Config, length: int, seed: int, checkpoint: Path | None = None) -> GPT:
    """The model in fp32 on the CPU, for sequences of up to `length`."""
    model = empty_model(config, length)
    materialize(model, seed, checkpoint)
    return model


def materialize(model: GPT, seed: int, checkpoint: Path | None) -> None:
    allocate(model, torch.device("cpu"))
    tensors = model.state_dict()
    for name, tensor in initial_weights(model, seed, checkpoint):
        tensors[name].copy_(tensor)


def empty_model(config: Config, length: int) -> GPT:
    """On the meta device, where it takes no memory."""
    with torch.device("meta"):
        model = GPT(config)
        model.max_seq_length = length
    return model


def allocate(model: GPT, device: torch.device) -> None:
    """Gives a model on the meta device, sharded or not, memory for its weights."""
    model.to_empty(device=device)
    model.reset_parameters()  # the rotary tables
    model.tie()


def initial_weights(model: GPT, seed: int, checkpoint: Path | None) -> Iterator[tuple[str, Tensor]]:
    """Each parameter and stored buffer whole, one at a time, however the model is laid out."""
    stored = model.state_dict()
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers()) if name in stored]
    if checkpoint is None:
        return ((name, _drawn(model, name, stored[name].shape, seed)) for name in names)
    shapes, read = _open(checkpoint)
    for name in sorted({*shapes, *stored}):
        found = tuple(shapes[name]) if name in shapes else "missing"
        wanted = tuple(stored[name].shape) if name in stored else "no such tensor"
        if found != wanted:
            raise UsageError(f"the weights in {checkpoint} do not fit this model: {name} is {found}, for {wanted}.")
    if model.config.tie_embeddings and not read("lm_head.weight").equal(read("transformer.wte.weight")):
        raise UsageError(f"train.tie_embeddings is set, but the head and the embedding in {checkpoint} differ.")
    return ((name, read(name)) for name in names)


def _drawn(model: GPT, name: str, shape: torch.Size, seed: int) -> Tensor:
    """From the seed and the tensor's own name, so that it depends on no other tensor and on no layout."""
    config = model.config
    if len(shape) < 2:
        owner = model.get_submodule(name.rpartition(".")[0])
        return torch.full(shape, 0.0 if name.endswith("bias") or getattr(owner, "add_unit_offset", False) else 1.0)
    if config.init_std is None:  # GPT-NeoX's, with the figures that litgpt uses
        std, residual_std = math.sqrt(2 / 5 / config.n_embd), 1 / math.sqrt(config.n_embd) / config.n_layer
    else:  # GPT-2's, which is also Megatron's
        std, residual_std = config.init_std, config.init_std / math.sqrt(2 * config.n_layer)
    tensor_seed = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7], "little")
    generator = torch.Generator().manual_seed(tensor_seed)
    return torch.empty(shape).normal_(std=residual_std if name.endswith(".proj.weight") else std, generator=generator)


def _open(folder: Path) -> tuple[dict[str, torch.Size], Callable[[str], Tensor]]:
    """The shape of each weight, and a way to read one without the others."""
    path = folder / WEIGHTS_FILE
    if not path.exists() and holds_shards(folder):
        shards = ShardFiles(folder)
        return shards.weight_shapes(), shards.weight
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} holds more than tensors, and loading it would run code. Save the weights alone."
        ) from error
    except (OSError, RuntimeError, EOFError, ValueError) as error:
        raise UsageError(f"cannot read the weights in {path}: {error}") from error
    weights = weights.get("model", weights)  # litgpt's training checkpoints
    weights = {name.removeprefix("_orig_mod."): tensor for name, tensor in weights.items()}
    if any(".attn.attn." in name for name in weights):  # its rows are in another order
        raise UsageError(f"{path} is in litgpt's old layout. Convert or download it again with today's litgpt.")
    return {name: tensor.shape for name, tensor in weights.items()}, weights.__getitem__


def find_checkpoint(name: str, option: str, cache: Path) -> Path:
    """A folder in litgpt's layout, for any checkpoint that a user may name. Hugging Face's are converted, once."""
    folder = hub.locate(name, ["*.json", "*.safetensors", CONFIG_FILE, WEIGHTS_FILE], option)
    for candidate in (folder, folder / "final"):
        if (candidate / WEIGHTS_FILE).is_file() or holds_shards(candidate):
            return candidate
    if steps := sorted(folder.glob(f"step-*/{CONFIG_FILE}")):
        raise UsageError(f"{option}: the run in {name} has not finished. Its newest checkpoint is {steps[-1].parent}.")
    sources = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".safetensors"))
    if not any(path.suffix == ".safetensors" for path in sources):
        raise UsageError(f"{option}: {name} holds neither {WEIGHTS_FILE} nor safetensors files.")
    model_name = Path(name).resolve().name
    key = files.fingerprint([CONVERSION_VERSION, [files.stamp(path) for path in sources]])
    return files.cached_folder(cache / "models" / key, lambda staging: _convert(sources, model_name, staging, option))


def _convert(sources: list[Path], model_name: str, folder: Path, option: str) -> None:
    from litgpt.scripts.convert_hf_checkpoint import convert_hf_checkpoint

    try:
        convertible = "hf_config" in named_fields(model_name)
    except UsageError:
        convertible = False
    if not convertible:
        raise UsageError(f"{option}: litgpt converts Hugging Face weights by name, and knows no {model_name!r}.")
    console.say(f"Converting {model_name} to litgpt's layout")
    for path in sources:
        if path.suffix == ".json":
            shutil.copyfile(path, folder / path.name)
        else:
            (folder / path.name).symlink_to(path.resolve())
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        convert_hf_checkpoint(folder.resolve(), model_name=model_name)
    for link in folder.glob("*.safetensors"):
        link.unlink()
