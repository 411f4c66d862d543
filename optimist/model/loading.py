"""Finds any checkpoint that a user may name, as a folder in litgpt's layout, and opens its weights."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from args import RunArgs, UsageError
from optimist import console, files, hub
from optimist.causal_lm import WEIGHTS_FILE
from optimist.checkpoint.format import MANIFEST_FILE, Checkpoint, DamagedCheckpointError
from optimist.checkpoint.sharded import ShardFiles, is_sharded
from optimist.model import lora, quantization
from optimist.model.lora import ADAPTER_FILE
from optimist.model.native import convert
from optimist.model.native.config import MODEL_CONFIG_FILE, make_config, saved_fields, source_config
from optimist.model.state_dict import ADAPTER_WEIGHTS_FILE, LazyStateDict, load_tensors

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "prompt*.yaml", MODEL_CONFIG_FILE)
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", WEIGHTS_FILE)


def find_checkpoint(name: str, option: str, cache: Path | None = None, model_name: str | None = None) -> Path:
    """Hugging Face's are downloaded and converted, once. `model_name` is litgpt's name for the architecture."""
    folder = hub.locate(name, _SMALL_FILES, option, is_enough=_is_downloaded)
    for candidate in (folder, folder / "final"):
        if any((candidate / file).is_file() for file in (WEIGHTS_FILE, ADAPTER_FILE)) or is_sharded(candidate):
            _warn_of_later_steps(candidate, folder)
            return _verify_weights(candidate, option)
    if steps := sorted(folder.glob(f"step-*/{MODEL_CONFIG_FILE}")):
        raise UsageError(f"{option}: the run in {name} has not finished. Its newest checkpoint is {steps[-1].parent}.")
    if (folder / "adapter_config.json").exists():
        raise UsageError(f"{option}: {name} is a PEFT adapter. Merge it into its base with peft, and name the result.")

    is_converted = (folder / MODEL_CONFIG_FILE).exists()  # in litgpt's layout, with its weights yet to be downloaded
    if not (is_converted or source_config(folder)):
        raise UsageError(f"{option}: {name} holds neither {WEIGHTS_FILE} nor a config.json of transformers.")
    known_as = model_name or Path(name).resolve().name
    fields = {} if is_converted else convert.model_fields(source_config(folder), known_as, option)
    # Only now, so that a refusal costs no download.
    for pattern in [WEIGHTS_FILE] if is_converted else _WEIGHT_FILES[:2]:
        if not _weight_files(folder):
            folder = hub.locate(name, [pattern], option)
    if not (weights := _weight_files(folder)):
        raise UsageError(f"{option}: {name} lacks its weights, or some of them: {' or '.join(_WEIGHT_FILES)}.")
    if is_converted:
        return folder
    small = sorted(path for pattern in _SMALL_FILES for path in folder.glob(pattern))
    key = files.fingerprint([convert.VERSION, fields, [files.stamp(path) for path in (*small, *weights)]])
    target = (cache or files.cache_root()) / "models" / key
    return files.cached_folder(target, lambda staging: convert.convert(fields, small, weights, staging, option))


def find_starting_checkpoint(args: RunArgs, option: str = "initial_checkpoint_dir") -> Path | None:
    """The weights that a new run starts from, if its arguments name any. `option` is the one that does."""
    name = args.starting_weights()
    return find_checkpoint(name, option, files.cache_root(args.data.cache_dir), args.model_name) if name else None


def _is_downloaded(folder: Path) -> bool:
    """transformers may have fetched the weights alone."""
    return bool(_weight_files(folder)) and (folder / "tokenizer_config.json").exists()


def _warn_of_later_steps(chosen: Path, run: Path) -> None:
    """A finished run that was extended and then stopped still has its old final/."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        step = json.loads((chosen / MANIFEST_FILE).read_text(encoding="utf-8"))["progress"]["step"]
        if (newest := max(run.glob("step-*"))).name > f"step-{step:08d}":
            console.warn(f"using {chosen}, from step {step:,}. The run continued to {newest}.")


def _weight_files(folder: Path) -> list[Path]:
    """All the weight files, or none if any is missing."""
    for pattern in _WEIGHT_FILES:
        index = folder / f"{pattern.replace('*', '')}.index.json"
        paths = list(folder.glob(pattern.replace("*", "")))
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            names = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
            paths = paths or sorted({folder / Path(name).name for name in names})
        if paths and all(path.exists() for path in paths):
            return paths
    return []


def _verify_weights(folder: Path, option: str) -> Path:
    """Only the weights are checked: a user may amend the other files, or remove the optimizer's state."""

    def is_weights(name: str) -> bool:
        is_shard = name.endswith(".distcp") and not any(folder.glob(f"{WEIGHTS_FILE}*"))
        return is_shard or name in (WEIGHTS_FILE, ADAPTER_WEIGHTS_FILE)

    try:
        if (folder / MANIFEST_FILE).exists():
            Checkpoint.open(folder, is_weights)
    except DamagedCheckpointError as error:
        raise UsageError(f"{option}: {folder} is damaged: {error}.") from error
    return folder


def open_file(folder: Path, name: str) -> LazyStateDict:
    """The tensors of that file or, where a sharded run wrote the folder, of its shards."""
    path = folder / name
    if not path.exists() and is_sharded(folder):
        shards = ShardFiles(folder)
        return LazyStateDict(folder, shards.weight_shapes(), shards.weight)
    weights = {name.removeprefix("_orig_mod."): tensor for name, tensor in load_tensors(path).items()}
    if any(".attn.attn." in name for name in weights):  # its rows are in another order
        raise UsageError(f"{path} is in litgpt's old layout. Convert or download it again with today's litgpt.")
    return LazyStateDict(folder, {name: tensor.shape for name, tensor in weights.items()}, weights.__getitem__)


def open_weights(folder: Path, base: str | None = None) -> LazyStateDict:
    """The full model. A 4-bit base is rounded as it was in training, and the adapter is added to that in fp32."""
    if (adapter := lora.Adapter.from_checkpoint(folder)) is None:
        return open_file(folder, WEIGHTS_FILE)
    frozen, factors = open_base(folder, adapter, base), open_file(folder, ADAPTER_WEIGHTS_FILE)
    config, args = make_config(saved_fields(folder)), adapter.lora

    def merged(name: str) -> Tensor:
        weight, layer = frozen.read(name), name.removesuffix(".weight")
        if adapter.quantize and quantization.applies_to(name, weight):
            weight = quantization.fake_quantize(weight, adapter.quantize)
        if f"{layer}.lora_A" not in factors.shapes:
            return weight
        up = lora.padded(factors.read(f"{layer}.lora_B"), lora.parts_of(layer, len(weight), config, args))
        return torch.addmm(
            weight.float(), up.float(), factors.read(f"{layer}.lora_A").float(), alpha=args.alpha / args.r
        )

    return LazyStateDict(folder, frozen.shapes, merged, (frozen, factors))


def open_base(folder: Path, adapter: lora.Adapter, name: str | None = None) -> LazyStateDict:
    """The model that the adapter in `folder` was trained on. `name` is where it is now."""
    try:
        found = find_checkpoint(name or adapter.base, "its base", model_name=saved_fields(folder).get("name"))
    except UsageError as error:
        raise UsageError(f"{folder} is an adapter, and needs {error} If it has moved, see --base.") from error
    base = None if found.resolve() == folder.resolve() else open_weights(found)
    if base is None or base.fingerprint() != adapter.base_fingerprint:
        raise UsageError(f"{folder} is an adapter for other weights than those now in {name or adapter.base}.")
    return base
