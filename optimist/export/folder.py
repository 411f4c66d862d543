"""An export as a folder for another tool. It appears only once that tool has read it back correctly."""

import dataclasses
from pathlib import Path

import safetensors
import torch

from args import UsageError
from optimist.errors import RunError
from optimist.export import qwen2, readback
from optimist.export.adapter import export_adapter
from optimist.export.card import CARD_FILE, card_name, model_card
from optimist.export.request import ExportRequest
from optimist.export.tokenizer_files import check_tokenizer, save_tokenizer
from optimist.export.towers import OtherTowers
from optimist.export.verification import ExportCheck, ExportMismatchError, select_rounding
from optimist.model.loading import weight_files
from optimist.model.spec import GENERATION_FILE
from optimist.storage.publishing import publishing
from optimist.utils import console, files


def export_folder(request: ExportRequest, must_be_portable: bool) -> dict[str, Path]:
    """Returns its files by their names in a repository. An export that is to be uploaded `must_be_portable`."""
    saved, target, form = request.saved, request.target, request.form
    saved.spec.check_exportable(saved.folder)
    if saved.adapter is None and (form == "peft" or saved.base):
        what = "--base" if saved.base else "--format peft"
        raise UsageError(f"{what} needs an adapter, and {saved.folder} is a full model.")
    towers = OtherTowers.find(request)
    check = ExportCheck(saved, request.template.tokenizer)
    try:
        with publishing(target) as staging:
            dataclasses.replace(request.template.settings, style=request.template.style).save(staging)
            save_tokenizer(request, staging)
            files.write_json(staging / GENERATION_FILE, request.generation)
            if form == "peft":
                result = export_adapter(request, check, staging, must_be_portable)
            elif form == "litgpt":
                result = _export_for_litgpt(request, check, staging)
            else:
                result = _export_for_transformers(request, check, staging, towers)
            check_tokenizer(request, staging)
            written = {path.name: target / path.name for path in staging.iterdir()}
            written[CARD_FILE] = target / card_name(target, "MODEL_CARD", CARD_FILE)
            (staging / written[CARD_FILE].name).write_text(model_card(request, result), encoding="utf-8")
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"cannot write {target}: {error}. Nothing was left there.") from error
    except ExportMismatchError as error:
        advice = " Export it merged, without --format peft." if form == "peft" else ""
        advice = " --text_only exports the decoder alone." if towers else advice
        raise RunError(f"the export failed its check, so nothing was written: {error}{advice}") from error
    console.say(result)
    style = "" if request.dialogue.style == "plain" else f" Its chat template has the style {request.dialogue.style}."
    console.say(f"Wrote {target} for {form}.{style}")
    return written


def _export_for_transformers(
    request: ExportRequest, check: ExportCheck, staging: Path, towers: OtherTowers | None
) -> str:
    saved, tokenizer = request.saved, request.template.tokenizer
    rounded = select_rounding(request, check, saved)
    dtype = getattr(torch, rounded.dtype)
    saved.spec.save_transformers_config(dtype, staging)
    tensors = saved.spec.transformers_tensors(rounded.weights)
    config = files.read_json(staging / "config.json")
    if towers:
        tensors, config = towers.with_decoder(tensors, dtype), towers.config(config, rounded.dtype)
        towers.copy_processor(staging)
    else:
        config |= {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    if qwen2.would_lose_its_tokenizer(config, tokenizer, staging):
        config, tensors = qwen2.as_llama(config, tensors)
    files.write_json(staging / "config.json", config)
    weight_files.save_for_transformers(tensors, staging)
    found = readback.transformers_logits(staging, check.ids, saved.options, staging, has_towers=bool(towers))
    return check.conclude(found, rounded, "transformers")


def _export_for_litgpt(request: ExportRequest, check: ExportCheck, staging: Path) -> str:
    try:
        converted, spec = request.saved.as_native()
    except UsageError as error:
        raise UsageError(f"--format litgpt cannot apply: {str(error).partition(' Use --')[0]}") from error
    rounded = select_rounding(request, check, converted)
    is_local = Path(spec.origin.name or "").is_absolute()
    spec.with_origin(name=None if is_local else spec.origin.name).save_for_litgpt(rounded.weights, staging)
    reader, found = readback.litgpt_logits(staging, spec.config, check)
    return check.conclude(found, rounded, reader)
