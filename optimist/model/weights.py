"""Gives a model its weights: drawn afresh, or from a checkpoint."""

import contextlib
import hashlib
import io
import math
import pickle
import shutil
from pathlib import Path

import torch
from torch import Tensor

from args import UsageError
from optimist import console, files, hub
from optimist.model.config import CONFIG_FILE, Config, named_fields
from optimist.model.gpt import GPT

WEIGHTS_FILE = "lit_model.pth"
CONVERSION_VERSION = 1


def build_model(config: Config, length: int, seed: int, checkpoint: Path | None = None) -> GPT:
    """The model in fp32 on the CPU, for sequences of up to `length`."""
    with torch.device("meta"):
        model = GPT(config)
        model.max_seq_length = length
    model.to_empty(device="cpu")
    model.reset_parameters()  # the rotary tables
    if config.tie_embeddings:
        model.lm_head.weight = model.transformer.wte.weight
    if checkpoint is None:
        _initialize(model, seed)
    else:
        _load(model, checkpoint / WEIGHTS_FILE)
    return model


@torch.no_grad()
def _initialize(model: GPT, seed: int) -> None:
    """Each tensor is drawn from the seed and its own name, so it depends on no other and on no layout."""
    config = model.config
    if config.init_std is None:  # GPT-NeoX's, with the figures that litgpt uses
        std, residual_std = math.sqrt(2 / 5 / config.n_embd), 1 / math.sqrt(config.n_embd) / config.n_layer
    else:
        std, residual_std = config.init_std, config.init_std / math.sqrt(2 * config.n_layer)
    for name, param in model.named_parameters():
        if param.ndim >= 2:
            tensor_seed = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7], "little")
            generator = torch.Generator().manual_seed(tensor_seed)
            param.normal_(std=residual_std if name.endswith(".proj.weight") else std, generator=generator)
        else:
            owner = model.get_submodule(name.rpartition(".")[0])
            param.fill_(0.0 if name.endswith("bias") or getattr(owner, "add_unit_offset", False) else 1.0)
    for name, buffer in model.named_buffers():
        if name not in ("cos", "sin"):
            buffer.zero_()


def _load(model: GPT, path: Path) -> None:
    try:
        weights: dict[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} holds more than tensors, and loading it would run code. Save the weights alone."
        ) from error
    except (OSError, RuntimeError, EOFError, ValueError) as error:
        raise UsageError(f"cannot read the weights in {path}: {error}") from error
    weights = weights.get("model", weights)  # type: ignore[assignment]  # litgpt's training checkpoints
    weights = {name.removeprefix("_orig_mod."): tensor for name, tensor in weights.items()}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        first_problem = str(error).splitlines()[1].strip()[:300]
        raise UsageError(f"the weights in {path} do not fit this model: {first_problem}") from error
    if model.config.tie_embeddings and not weights["lm_head.weight"].equal(weights["transformer.wte.weight"]):
        raise UsageError(f"train.tie_embeddings is set, but the head and the embedding in {path} differ.")


def find_checkpoint(name: str, option: str, cache: Path) -> Path:
    """A folder in litgpt's layout, for any checkpoint that a user may name. Hugging Face's are converted, once."""
    folder = hub.locate(name, ["*.json", "*.safetensors", CONFIG_FILE, WEIGHTS_FILE], option)
    for candidate in (folder, folder / "final"):
        if (candidate / WEIGHTS_FILE).is_file():
            return candidate
    if steps := sorted(folder.glob(f"step-*/{WEIGHTS_FILE}")):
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
