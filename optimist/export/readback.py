"""Loads an export with the tool that it was written for, and computes its logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import litgpt
import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from args import UsageError
from optimist.causal_lm import WEIGHTS_FILE
from optimist.errors import one_line
from optimist.export.verification import ExportCheck, ExportMismatchError
from optimist.model.adapters.quantization import quiet_bitsandbytes
from optimist.model.hf.adapters import import_peft
from optimist.model.hf.config import auto_class, quiet
from optimist.model.hf.network import empty_network
from optimist.model.hf.weights import loading_in_place
from optimist.model.loading.backends import LoadOptions
from optimist.model.loading.block_by_block import with_mapped_weights
from optimist.model.loading.checkpoints import MODEL_FILES
from optimist.model.loading.locating import weight_files
from optimist.model.loading.saved_model import SavedModel
from optimist.model.loading.state_dict import load_tensors
from optimist.model.native.config import MODEL_CONFIG_FILE, Config
from optimist.utils import console, files


@torch.no_grad()
def transformers_logits(
    folder: Path,
    ids: Tensor,
    options: LoadOptions,
    scratch: Path,
    adapter: Path | None = None,
    vocab_size: int = 0,
    has_towers: bool = False,
) -> Tensor:
    """With an adapter, `folder` is its base, and `vocab_size` the rows that it was trained with."""
    try:
        model, unused = _from_pretrained(folder, options, scratch, has_towers)
    except ExportMismatchError as error:
        if adapter:
            raise UsageError(f"peft cannot use the base model. {error} Export the adapter merged.") from error
        raise
    if unused and not (adapter or has_towers):  # a published model may well have such tensors
        raise ExportMismatchError(f"transformers does not use {min(unused)}.")
    with with_mapped_weights(model):
        if adapter:
            model = _with_adapter(model, adapter, vocab_size)
        with _reading("transformers"):
            logits = model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]
    return logits[:, :vocab_size] if adapter else logits  # litgpt's definitions leave out some unused rows


def _from_pretrained(folder: Path, options: LoadOptions, scratch: Path, has_towers: bool) -> tuple[Any, set[str]]:
    """With its parameters mapped in the files' own dtype, and the names of the tensors that it has no place for."""
    source = files.read_json(folder / "config.json")
    is_whole = has_towers and source["model_type"] in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    loader = transformers.AutoModelForImageTextToText if is_whole else auto_class(source)
    stored = (tensor for path in weight_files(folder, MODEL_FILES) for tensor in load_tensors(path).values())
    kernels = dict(attn_implementation="eager", experts_implementation="eager")
    with _reading("transformers"), loading_in_place(stored, scratch) as dtype:
        model, report = loader.from_pretrained(
            folder, dtype=dtype, trust_remote_code=options.trust_remote_code, output_loading_info=True, **kernels
        )
    if report["missing_keys"]:
        raise ExportMismatchError(f"transformers misses {min(report['missing_keys'])}.")
    if getattr(model.config, "rescale_every", 0):  # RWKV would change its weights in place, to the same effect
        model.config.rescale_every = 0
    _restore_buffers(model)
    return model, set(report["unexpected_keys"])


def _restore_buffers(model: Any) -> None:
    """Those that are not in the files, as a model in fp32 computes them."""
    stored = model.state_dict().keys()
    is_broken = False
    for name, computed in empty_network(type(model), model.config, "eager").named_buffers():
        buffer = model.get_buffer(name)
        if not buffer.is_floating_point():
            continue
        # transformers 5.3 leaves RecurrentGemma's frequencies uninitialized, whoever wrote its files.
        is_broken |= model.config.model_type == "recurrent_gemma" and "inv_freq" in name and not buffer.equal(computed)
        buffer.data = buffer.float() if name in stored else computed
    if is_broken:
        console.warn("the installed transformers loads any RecurrentGemma with wrong rotary frequencies.")


def _with_adapter(model: Any, adapter: Path, vocab_size: int) -> Any:
    needs_rows = vocab_size > model.get_input_embeddings().weight.size(0)
    with _reading("peft"):
        if needs_rows:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        peft = import_peft()
        with quiet_bitsandbytes():
            model = peft.get_peft_model(model, peft.PeftConfig.from_pretrained(adapter))
        report = model.load_adapter(adapter, "default")
        if wrong := [*report.missing_keys, *report.unexpected_keys]:
            raise ExportMismatchError(f"peft does not find its layers and the file's alike, as for {min(wrong)}.")
    if needs_rows:
        console.warn(
            f"the adapter has more tokens than its base. Call resize_token_embeddings({vocab_size}) on that first, "
            "or load it with AutoPeftModelForCausalLM."
        )
    return model


@torch.no_grad()
def litgpt_logits(folder: Path, config: Config, check: ExportCheck) -> tuple[str, Tensor]:
    """Also returns the reader's name."""
    if config.yarn_factor:
        raise UsageError("--format litgpt cannot apply: litgpt would load this model, and compute it without YaRN.")
    if config.learned_positions or config.mlp_class_name == "ReLUMLP":
        console.warn("litgpt has no learned positions and no ReLU, so only Optimist can load this folder.")
        saved = SavedModel(folder)
        return "Optimist", check.logits(saved.spec, saved.source)
    with _reading("litgpt"):
        with torch.device("meta"):
            model = litgpt.GPT(litgpt.Config.from_file(folder / MODEL_CONFIG_FILE))
            model.max_seq_length = check.length
        model.load_state_dict(load_tensors(folder / WEIGHTS_FILE), assign=True)
        model.cos, model.sin = model.rope_cache(device=check.ids.device)
        with with_mapped_weights(model):
            return "litgpt", model(check.ids)[0]


@contextmanager
def _reading(reader: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except (ExportMismatchError, MemoryError):
        raise
    except Exception as error:
        raise ExportMismatchError(f"{reader} cannot load it: {one_line(error)}.") from error
