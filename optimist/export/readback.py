"""Loads an export with the tool that it was written for, and computes its logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import litgpt
import torch
from torch import Tensor

from args import UsageError
from optimist.causal_lm import WEIGHTS_FILE
from optimist.errors import one_line
from optimist.export.verification import ExportMismatchError
from optimist.model.hf.adapters import import_peft
from optimist.model.hf.config import auto_class, quiet
from optimist.model.hf.network import empty_network
from optimist.model.loading.backends import LoadOptions
from optimist.model.loading.saved_model import SavedModel
from optimist.model.loading.state_dict import load_tensors
from optimist.model.native.config import MODEL_CONFIG_FILE, Config
from optimist.utils import console, files


@torch.no_grad()
def transformers_logits(
    folder: Path, ids: Tensor, options: LoadOptions, adapter: Path | None = None, vocab_size: int = 0
) -> Tensor:
    """With an adapter, `folder` is its base, and `vocab_size` the rows that it was trained with."""
    loader = auto_class(files.read_json(folder / "config.json"))
    try:
        with _reading("transformers"):
            model, report = loader.from_pretrained(
                folder,
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
                trust_remote_code=options.trust_remote_code,
                output_loading_info=True,
            )
        if report["missing_keys"]:
            raise ExportMismatchError(f"transformers misses {min(report['missing_keys'])}.")
    except ExportMismatchError as error:
        if adapter:
            raise UsageError(f"peft cannot use the base model. {error} Export the adapter merged.") from error
        raise
    _check_rotary_frequencies(model)
    if report["unexpected_keys"] and not adapter:
        raise ExportMismatchError(f"transformers does not use {min(report['unexpected_keys'])}.")
    if adapter:
        needs_rows = vocab_size > model.get_input_embeddings().weight.size(0)
        with _reading("peft"):
            if needs_rows:
                model.resize_token_embeddings(vocab_size, mean_resizing=False)
            peft = import_peft()
            model = peft.get_peft_model(model, peft.PeftConfig.from_pretrained(adapter))
            report = model.load_adapter(adapter, "default")
            if wrong := [*report.missing_keys, *report.unexpected_keys]:
                raise ExportMismatchError(f"peft does not find its layers and the file's alike, as for {min(wrong)}.")
        if needs_rows:
            console.warn(
                f"the adapter has more tokens than its base. Call resize_token_embeddings({vocab_size}) on that first, "
                "or load it with AutoPeftModelForCausalLM."
            )
    with _reading("transformers"):
        logits = model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]
    return logits[:, :vocab_size] if adapter else logits  # litgpt's definitions leave out some unused rows


@torch.no_grad()
def litgpt_logits(folder: Path, config: Config, ids: Tensor) -> tuple[str, Tensor]:
    """Also returns the reader's name."""
    if config.learned_positions or config.mlp_class_name == "ReLUMLP":
        console.warn("litgpt has no learned positions and no ReLU, so only Optimist can load this folder.")
        return "Optimist", SavedModel(folder).load(ids.size(1))(ids)[0]
    with _reading("litgpt"):
        with torch.device("meta"):
            model = litgpt.GPT(litgpt.Config.from_file(folder / MODEL_CONFIG_FILE))
            model.max_seq_length = ids.size(1)
        model.load_state_dict(load_tensors(folder / WEIGHTS_FILE), assign=True)
        model.cos, model.sin = model.rope_cache(device=ids.device)
        return "litgpt", model.float().eval()(ids)[0]


def _check_rotary_frequencies(model: Any) -> None:
    """They are not in the files. transformers 5.3 leaves RecurrentGemma's uninitialized, whoever wrote those."""
    if model.config.model_type == "recurrent_gemma":
        is_broken = False
        for name, buffer in empty_network(type(model), model.config, "eager").named_buffers():
            if "inv_freq" in name and not model.get_buffer(name).equal(buffer):
                model.get_buffer(name).copy_(buffer)
                is_broken = True
        if is_broken:
            console.warn("the installed transformers loads any RecurrentGemma with wrong rotary frequencies.")


@contextmanager
def _reading(reader: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except (ExportMismatchError, MemoryError):
        raise
    except Exception as error:
        raise ExportMismatchError(f"{reader} cannot load it: {one_line(error)}.") from error
