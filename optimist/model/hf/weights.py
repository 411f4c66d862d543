"""Reads a Hugging Face checkpoint with `from_pretrained`, which renames, fuses and ties its tensors."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from args import UsageError
from optimist.model.hf.config import refusing
from optimist.model.loading.mapped import is_computed, on_disk
from optimist.utils.process import preserve_process_state

_DECODER_PREFIX = re.compile(r"(model\.)?(language_model|text_model)\.")


@dataclass(frozen=True)
class LoadedWeights:
    state: dict[str, Tensor]
    """Under the names that the model has in memory. Large tensors are memory-mapped."""
    is_tied: bool
    warnings: list[str]


def read_weights(
    model_class: Any, config: Any, tensors: dict[str, Tensor], scratch: Path, is_text_tower: bool
) -> LoadedWeights:
    """`tensors` are the files'. With `is_text_tower`, they are of a multimodal model, and `config` is its decoder's."""
    if is_text_tower:
        tensors = {own: tensors[name] for name, own in decoder_names(tensors, model_class.base_model_prefix).items()}
    with refusing("transformers cannot load the weights"), loading_in_place(tensors.values(), scratch) as dtype:
        network, report = model_class.from_pretrained(
            None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise UsageError(f"{name} is {tuple(found)} in its weights, and {tuple(expected)} by its config.json.")
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"its weights lack {_some(missing)}, which {model_class.__name__} needs.")

    warnings = []
    buffers = dict(network.named_buffers())  # older checkpoints stored causal masks and the like
    if unexpected := sorted(n for n in report["unexpected_keys"] if not (n in buffers or n.endswith("masked_bias"))):
        warnings.append(f"{model_class.__name__} does not use the stored {_some(unexpected)}.")
    head, embedding = network.get_output_embeddings().weight, network.get_input_embeddings().weight
    if getattr(config, "tie_word_embeddings", False) and head is not embedding and network._tied_weights_keys:
        warnings.append("config.json ties the head to the embedding, but the stored ones differ. Both are kept.")
    return LoadedWeights(network.state_dict(), head is embedding, warnings)


@contextmanager
def loading_in_place(stored: Iterable[Tensor], scratch: Path) -> Iterator[torch.dtype]:
    """Yields the dtype in which most parameters are views of the files. Any others go to `scratch` as they appear."""
    dtypes = {tensor.dtype for tensor in stored if tensor.is_floating_point() and tensor.ndim}
    narrowest = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
    if narrowest.itemsize < 2:
        raise UsageError("its weights are quantized to 8 bits or fewer. Use the unquantized model, with --quantize.")

    def move(module: nn.Module, name: str, param: nn.Parameter) -> None:
        if not param.is_meta and is_computed(param):
            narrow = param.data.to(narrowest)
            param.data = on_disk(narrow if narrow.to(param.dtype).equal(param) else param.data, scratch)

    with preserve_process_state(), register_module_parameter_registration_hook(move):
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or it reads ahead without a limit
        yield narrowest if len(dtypes) == 1 else torch.float32


def decoder_names(names: Collection[str], prefix: str) -> dict[str, str]:
    """For each of a multimodal model's tensors that is its decoder's, the name in a checkpoint of that alone."""
    if not any(map(_DECODER_PREFIX.match, names)):  # Qwen2-VL keeps the decoder's own names
        return {name: name for name in names if name.startswith((f"{prefix}.", "lm_head."))}
    renamed = {name: name for name in names if name.startswith("lm_head.")}
    for name in names:
        if match := _DECODER_PREFIX.match(name):
            rest = name[match.end() :].removeprefix("language_model.")
            renamed[name] = rest if rest.startswith(("model.", "lm_head.")) else f"model.{rest}"
    return renamed


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
