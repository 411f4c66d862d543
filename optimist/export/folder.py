"""`optimist export`: a folder for another tool. It appears only once that tool has read it back correctly."""

import dataclasses
from pathlib import Path

import safetensors
import torch

from args import UsageError
from optimist.data.finetune.templates import PromptTemplate
from optimist.data.tokenizer import Tokenizer, has_tokenizer
from optimist.errors import RunError
from optimist.export import readback
from optimist.export.generation_settings import generation_settings
from optimist.export.verification import ExportCheck, ExportMismatchError, check_tokenizer
from optimist.model.adapters.lora import PEFT_CONFIG_FILE
from optimist.model.loading import checkpoints, locating
from optimist.model.loading.backends import LoadOptions, has_spec
from optimist.model.loading.saved_model import SavedModel, load_model
from optimist.model.loading.state_dict import WeightSource, as_lazy
from optimist.model.spec import GENERATION_FILE, Origin
from optimist.storage.publishing import BASE_FOLDER, check_target_folder, publishing
from optimist.utils import console, files


def export_checkpoint(saved: SavedModel, template: PromptTemplate, target: Path, form: str, dtype_name: str) -> None:
    saved.spec.check_exportable(saved.folder)
    if saved.adapter is None and (form == "peft" or saved.base):
        what = "--base" if saved.base else "--format peft"
        raise UsageError(f"{what} needs an adapter, and {saved.folder} is a full model.")
    tokenizer = template.tokenizer
    dtype = getattr(torch, dtype_name)
    check = ExportCheck(saved, template.tokenizer)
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
    spec = saved.spec
    if form == "litgpt":
        try:
            converted, native = saved.as_native()
        except UsageError as error:
            raise UsageError(f"--format litgpt cannot apply: {str(error).partition(' Use --')[0]}") from error
        weights = native.save_for_litgpt(converted.source, converted.adapter, dtype, staging)
        spec = native
    else:
        weights = spec.save_for_transformers(saved.source, saved.adapter, dtype, staging)
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise UsageError(f"some weights are not finite as {dtype}. Try --dtype bfloat16 or float32.")
    if form == "transformers":
        ids = {"bos_token_id": template.tokenizer.bos_id, "eos_token_id": template.tokenizer.eos_id}
        files.write_json(staging / "config.json", files.read_json(staging / "config.json") | ids)
    if not check.fits_in_memory:
        return check.skipped()
    trained = expected = check.logits(saved.load(check.length))
    if dtype != torch.float32:  # rounding may change the logits by more than a mistake does
        expected = check.logits(load_model(spec, WeightSource(as_lazy(staging, weights)), None, check.length))
    del weights
    if form == "litgpt":
        reader, found = readback.litgpt_logits(staging, native.config, check.ids)
    else:
        reader, found = "transformers", readback.transformers_logits(staging, check.ids, saved.options)
    check.compare(found, expected, reader)
    return check.report(found, trained, reader)


def _export_adapter(saved: SavedModel, check: ExportCheck, staging: Path, target: Path, dtype: torch.dtype) -> str:
    adapter, source, spec = saved.adapter, saved.source, saved.spec
    assert adapter and source.adapter
    base_name = locating.pinned(
        saved.base or checkpoints.locate_base(saved.folder, adapter, saved.options), saved.options
    )
    base = locating.locate_files(base_name, "its base", saved.options)
    if has_spec(base):
        check_target_folder(target, with_base=True)
        spec.save_for_peft(source, adapter, str(base), dtype, staging, {})
        base = _export_base(base, saved.options, staging, target)
    else:
        spec.save_for_peft(source, adapter, base_name, dtype, staging, Origin.from_checkpoint(base).config)
    if adapter.quantize:
        console.warn(f"the adapter was trained on {adapter.quantize} weights, and fits those best.")
    if not check.fits_in_memory:
        return check.skipped()

    # peft will put it on the unquantized base.
    factors = as_lazy(staging, {name: source.adapter.read(name).to(dtype) for name in source.adapter.shapes})
    as_exported = dataclasses.replace(source, adapter=factors, quantize=None)
    expected = check.logits(load_model(spec, as_exported, adapter, check.length))
    found = readback.transformers_logits(base, check.ids, saved.options, staging, expected.size(-1))
    check.compare(found, expected, "peft")
    return check.report(found, expected, "peft")


def _export_base(checkpoint: Path, options: LoadOptions, staging: Path, target: Path) -> Path:
    """peft cannot load a checkpoint, and its run may replace it. So the adapter gets a base of its own."""
    folder = staging / BASE_FOLDER
    saved = SavedModel(checkpoint, None, options)
    folder.mkdir()
    if has_tokenizer(checkpoint):
        Tokenizer(checkpoint).save(folder)
    saved.spec.save_for_transformers(saved.source, saved.adapter, torch.float32, folder)
    settings = files.read_json(staging / PEFT_CONFIG_FILE)
    settings |= {"base_model_name_or_path": str(target / BASE_FOLDER), "revision": None}
    files.write_json(staging / PEFT_CONFIG_FILE, settings)
    size = sum(path.stat().st_size for path in folder.iterdir())
    console.say(
        f"Its base is a checkpoint, so a copy for transformers goes in {target / BASE_FOLDER}: {size / 1e6:,.1f} MB."
    )
    return folder
