"""`optimist export`: a folder for another tool, written atomically."""

from pathlib import Path

import torch

from args import UsageError
from optimist import console, files
from optimist.data.examples.templates import PromptTemplate, load_styles
from optimist.model.lora import Adapter
from optimist.model.native.config import source_config
from optimist.model.native.export import MergedModel, save_for_peft, transformers_config, write_json

PROBE = "A merged model should compute what the model and its adapter did, to within rounding: 1, 2, 3."


def export_checkpoint(
    folder: Path, template: PromptTemplate, base: str | None, target: Path, form: str, dtype_name: str
) -> None:
    """`base` is where an adapter's base model is, if it has moved."""
    tokenizer, dtype, adapter = template.tokenizer, getattr(torch, dtype_name), Adapter.from_checkpoint(folder)
    if adapter is None and (form == "peft" or base):
        raise UsageError(f"{'--base' if base else '--format peft'} needs an adapter, and {folder} is a full model.")
    special_ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    definition = {} if form == "litgpt" else transformers_config(folder) | special_ids

    with files.staged_folder(target) as staging:
        template.save(staging, load_styles(folder))
        tokenizer.save(staging, template.template if template.style == "chat" else None)
        if adapter and form == "peft":
            base = base or adapter.base
            save_for_peft(folder, staging, adapter, base, dtype)
            if Path(base).is_dir() and not any(Path(base).glob("*.safetensors")):
                console.warn(f"peft cannot load the base {base} as it is. Export that too.")
            if adapter.quantize:
                console.warn(f"the adapter was trained on {adapter.quantize} weights, and fits those best.")
        else:
            merged = MergedModel.from_checkpoint(folder, dtype, base)
            if form == "litgpt":
                merged.save_for_litgpt(staging, source_config(folder))
            else:
                merged.save_for_transformers(staging, definition)
                stop_ids = sorted({tokenizer.eos_id, template.stop_id})
                write_json(staging / "generation_config.json", special_ids | {"eos_token_id": stop_ids})
            if adapter:
                gap, spread = merged.max_logit_difference(folder, base, tokenizer.prefix + tokenizer.encode(PROBE))
                console.say(
                    f"Merged in {dtype_name}. On one sentence the logit gap is {gap:.2g}, in a range of {spread:.3g}."
                )
    style = "" if template.style == "plain" else f" Its prompts take the style {template.style}."
    console.say(f"Wrote {target} for {form}.{style}")
