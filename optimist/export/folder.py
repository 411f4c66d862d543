"""`optimist export`: a folder for another tool. It appears only once that tool has read it back correctly."""

import dataclasses
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from args import UsageError
from optimist.data.finetune.templates import PromptTemplate
from optimist.data.tokenizer import Tokenizer, has_tokenizer
from optimist.errors import RunError
from optimist.export import readback
from optimist.export.generation_settings import generation_settings
from optimist.export.verification import ExportCheck, ExportMismatchError, check_tokenizer
from optimist.model.adapters.lora import PEFT_CONFIG_FILE
from optimist.model.hf import adapter_files
from optimist.model.hf.config import quiet
from optimist.model.loading import checkpoints, locating
from optimist.model.loading.backends import LoadOptions, has_definition
from optimist.model.loading.saved_model import SavedModel, load_model
from optimist.model.loading.state_dict import WeightSource, as_lazy
from optimist.model.native import export as native
from optimist.model.native.peft_export import save_for_peft
from optimist.model.native.spec import NativeDefinition
from optimist.model.spec import GENERATION_FILE, Origin
from optimist.storage.publishing import BASE_FOLDER, check_target_folder, publishing
from optimist.utils import console, files

SHARD_SIZE = "5GB"  # safetensors copies a whole file's tensors as it writes them


def export_checkpoint(saved: SavedModel, template: PromptTemplate, target: Path, form: str, dtype_name: str) -> None:
    if saved.definition.backend == "factory":
        raise UsageError(f"no other tool has the class of a model of your own. Its state dict is in {saved.folder}.")
    if saved.adapter is None and (form == "peft" or saved.base):
        what = "--base" if saved.base else "--format peft"
        raise UsageError(f"{what} needs an adapter, and {saved.folder} is a full model.")
    tokenizer, dtype, check = template.tokenizer, getattr(torch, dtype_name), ExportCheck(saved, template.tokenizer)
    try:
        with publishing(target) as staging:
            dataclasses.replace(template.settings, style=template.style).save(staging)
            tokenizer.save(staging, template.chat.source if template.style == "chat" else None, form == "litgpt")
            files.write_json(staging / GENERATION_FILE, generation_settings(saved, template))
            if form == "peft":
                result = _export_adapter(saved, check, staging, target, dtype)
            else:
                result = _export_model(saved, check, staging, form, dtype, template)
            check_tokenizer(staging, template, form)
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"cannot write {target}: {error}. Nothing was left there.") from error
    except ExportMismatchError as error:
        advice = " Export it merged, without --format peft." if form == "peft" else ""
        raise RunError(f"the export failed its check, so nothing was written: {error}{advice}") from error
    console.say(result)
    style = "" if template.style == "plain" else f" Its prompts take the style {template.style}."
    console.say(f"Wrote {target} for {form}.{style}")


def _export_model(
    saved: SavedModel, check: ExportCheck, staging: Path, form: str, dtype: torch.dtype, template: PromptTemplate
) -> str:
    """An adapter is merged."""
    definition, weights = _write_model(saved, staging, form, dtype)
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise UsageError(f"some weights are not finite as {dtype}. Try --dtype bfloat16 or float32.")
    if form == "transformers":
        ids = {"bos_token_id": template.tokenizer.bos_id, "eos_token_id": template.tokenizer.eos_id}
        files.write_json(staging / "config.json", files.read_json(staging / "config.json") | ids)
    if not check.fits_in_memory:
        return check.skipped()
    trained = expected = check.logits(saved.load(check.length))
    if dtype != torch.float32:  # rounding may change the logits by more than a mistake does
        expected = check.logits(load_model(definition, WeightSource(as_lazy(staging, weights)), None, check.length))
    del weights
    if form == "litgpt":
        reader, found = readback.litgpt_logits(staging, definition.config, check.ids)
    else:
        reader, found = "transformers", readback.transformers_logits(staging, check.ids, saved.options)
    check.compare(found, expected, reader)
    return check.report(found, trained, reader)


def _write_model(saved: SavedModel, staging: Path, form: str, dtype: torch.dtype) -> tuple[Any, dict[str, Tensor]]:
    """Returns the definition and the weights that the files should hold."""
    definition: Any = saved.definition
    if form == "litgpt" and definition.backend != "native":
        options = dataclasses.replace(saved.options, backend="native")
        try:
            folder = checkpoints.switch_backend(saved.folder, saved.base, options)
        except UsageError as error:
            raise UsageError(f"--format litgpt cannot apply: {str(error).partition(' Use --')[0]}") from error
        return _write_model(SavedModel(folder), staging, form, dtype)
    if isinstance(definition, NativeDefinition):
        weights = native.rounded_weights(
            definition, checkpoints.open_weights(saved.folder, saved.base, saved.options), dtype
        )
        (native.save_for_litgpt if form == "litgpt" else native.save_for_transformers)(definition, weights, staging)
        return definition, weights

    network = adapter_files.merged_network(definition.build(1, saved.source, saved.adapter), dtype, staging)
    generation = (staging / GENERATION_FILE).read_bytes() if (staging / GENERATION_FILE).exists() else b"{}"
    with quiet():
        network.save_pretrained(staging, max_shard_size=SHARD_SIZE)
    (staging / GENERATION_FILE).write_bytes(generation)
    definition.save_code(staging)
    if "text_config" in definition.source and network.config.model_type != definition.source["model_type"]:
        # transformers finds this decoder's class only through the multimodal model's config.
        files.write_json(staging / "config.json", definition.source | {"text_config": network.config.to_dict()})
    for path in staging.glob("*.safetensors"):  # safetensors creates them with mode 0600
        path.chmod(staging.stat().st_mode & 0o666)
    return definition, network.state_dict()


def _export_adapter(saved: SavedModel, check: ExportCheck, staging: Path, target: Path, dtype: torch.dtype) -> str:
    adapter, source, definition = saved.adapter, saved.source, saved.definition
    assert adapter and source.adapter
    base_name = locating.pinned(
        saved.base or checkpoints.locate_base(saved.folder, adapter, saved.options), saved.options
    )
    base = locating.locate_files(base_name, "its base", saved.options)
    is_checkpoint = has_definition(base)
    if is_checkpoint:
        check_target_folder(target, with_base=True)
    if isinstance(definition, NativeDefinition):
        save_for_peft(saved.folder, staging, adapter, str(base) if is_checkpoint else base_name, dtype)
    else:
        model: Any = definition.build(1, source, adapter)
        base_config = {} if is_checkpoint else Origin.from_checkpoint(base).config
        adapter_files.write_adapter(model, source.adapter, base_name, base_config, dtype, staging)
    if is_checkpoint:
        base = _export_base(base, saved.options, staging, target)
    if adapter.quantize:
        console.warn(f"the adapter was trained on {adapter.quantize} weights, and fits those best.")
    if not check.fits_in_memory:
        return check.skipped()

    # peft will put it on the unquantized base.
    factors = as_lazy(staging, {name: source.adapter.read(name).to(dtype) for name in source.adapter.shapes})
    as_exported = dataclasses.replace(source, adapter=factors, quantize=None)
    expected = check.logits(load_model(definition, as_exported, adapter, check.length))
    found = readback.transformers_logits(base, check.ids, saved.options, staging, expected.size(-1))
    check.compare(found, expected, "peft")
    return check.report(found, expected, "peft")


def _export_base(checkpoint: Path, options: LoadOptions, staging: Path, target: Path) -> Path:
    """peft cannot load a checkpoint, and its run may replace it. So the adapter gets a base of its own."""
    folder, saved = staging / BASE_FOLDER, SavedModel(checkpoint, None, options)
    folder.mkdir()
    if has_tokenizer(checkpoint):
        Tokenizer(checkpoint).save(folder)
    _write_model(saved, folder, "transformers", torch.float32)
    settings = files.read_json(staging / PEFT_CONFIG_FILE)
    settings |= {"base_model_name_or_path": str(target / BASE_FOLDER), "revision": None}
    files.write_json(staging / PEFT_CONFIG_FILE, settings)
    size = sum(path.stat().st_size for path in folder.iterdir())
    console.say(
        f"Its base is a checkpoint, so a copy for transformers goes in {target / BASE_FOLDER}: {size / 1e6:,.1f} MB."
    )
    return folder
