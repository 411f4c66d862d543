"""An export's model card. It is made to be published, so it has no local path and no text from the data."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from args import UsageError
from optimist._version import __version__
from optimist.checkpoint.logs import read_records
from optimist.checkpoint.resume import read_saved_arguments
from optimist.errors import RunError
from optimist.export.request import ExportRequest
from optimist.model.loading.backends import has_spec
from optimist.model.loading.lineage import starting_point
from optimist.model.loading.locating import locate_files
from optimist.model.loading.saved_model import SavedModel
from optimist.storage import hub, layout
from optimist.utils import console

CARD_FILE = "README.md"
# Only these are shown, since any other option may hold a path or a name of the user's.
_SETTINGS: tuple[str, ...] = ("optim.name", "optim.learning_rate", "optim.weight_decay", "optim.schedule")
_SETTINGS += ("train.global_batch_size", "train.max_seq_length", "train.epochs", "precision", "seed")
_ADAPTER_SETTINGS = ("lora.r", "lora.alpha", "lora.dropout", "quantize")
_METRICS = {"val_loss": "Validation loss", "val_accuracy": "Validation accuracy", "val_margin": "Reward margin"}
_METRICS |= {"val_bpb": "Bits per byte", "val_reward": "Reward"}
_METHODS = {
    "grpo": "GRPO",
    "distill": "Distillation",
    "cross_entropy": "Supervised finetuning",
    "dpo": "DPO",
    "simpo": "SimPO",
}


def card_name(folder: Path, stem: str, preferred: str | None = None) -> str:
    """One that no file of the user's has."""
    names = itertools.chain([preferred or f"{stem}.md", f"{stem}.md"], (f"{stem}-{n}.md" for n in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(folder / name))


def model_card(request: ExportRequest, check: str) -> str:
    """`check` says how the export was read back."""
    saved = request.saved
    runs = list(_runs(saved))[::-1]
    repository, commit = hub.split_revision(saved.spec.origin.name or "")
    is_public = bool(commit) and not Path(repository).is_absolute()
    header: dict[str, Any] = {"library_name": request.form, "pipeline_tag": "text-generation", "tags": ["optimist"]}
    if is_public:
        header["base_model"] = repository
        base = f"[{repository}](https://huggingface.co/{repository}), at commit {str(commit)[:12]}"
    elif saved.spec.origin.is_pretrained_here or (runs and _method(runs[0]) == "Pretraining"):
        base = "none. It was trained from random weights"
    else:
        base = "a model that was read from a folder"
    style = request.dialogue.style
    prompts = "it continues text" if "default" not in request.chat_templates else "use its chat template"
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        "# A language model" + (f" based on {repository.rpartition('/')[2]}" if is_public else "") + "\n",
        f"- Base model: {base}",
        f"- Prompts: {prompts}" + ("" if style in ("chat", "plain") else f", which has the style `{style}`"),
        f"- Exported for {request.form} by Optimist {__version__}. {check}",
    ]
    for number, run in enumerate(runs, start=1):
        lines += [f"\n## {f'{number}. ' if runs[1:] else ''}{_method(run)}\n", *_describe_run(run)]
    return "\n".join(lines) + "\n"


def _runs(saved: SavedModel) -> Iterator[Path]:
    """The checkpoints that led to it, from the last, as far as they can still be found."""
    seen: set[Path] = set()
    while layout.manifest_of(saved.folder) and saved.folder not in seen:
        seen.add(saved.folder)
        yield saved.folder
        with suppress(UsageError, RunError), console.muted():
            start = starting_point(saved)
            if start and Path(start).is_dir() and has_spec(folder := locate_files(start, "its base", saved.options)):
                saved = SavedModel(folder, None, saved.options)


def _method(run: Path) -> str:
    args = read_saved_arguments(run)
    if "checkpoint_dir" in args:
        name = _METHODS.get(args.get("objective", {}).get("name", "cross_entropy"), "Finetuning")
    else:
        name = "Continued pretraining" if args.get("initial_checkpoint_dir") else "Pretraining"
    return name + (f" with {'Q' * bool(args.get('quantize'))}LoRA" if args.get("lora", {}).get("r") else "")


def _logged_in(checkpoint: Path) -> Path | None:
    """The directory of the run that trained it. A kept base lies in that of a later run."""
    if not layout.is_base(checkpoint.name):
        return layout.run_of(checkpoint)
    manifest = layout.manifest_of(checkpoint)
    folder = Path(manifest.get("launch", {}).get("run_directory", checkpoint))
    is_same_run = "run" in manifest and layout.manifest_of(folder / layout.FINAL).get("run") == manifest["run"]
    return folder if is_same_run else None


def _describe_run(run: Path) -> list[str]:
    args, manifest = read_saved_arguments(run), layout.manifest_of(run)
    progress = manifest["progress"]
    amounts = [
        console.plural(progress[key], noun)
        for key, noun in (("samples", "sample"), ("tokens", "token"))
        if key in progress
    ]
    lines = [f"It trained for {console.plural(progress['step'], 'step')}, on {' and '.join(amounts)}.\n"]

    names = [*_SETTINGS, *(_ADAPTER_SETTINGS if args.get("lora", {}).get("r") else ())]
    names += ["objective.beta"] if _method(run).startswith(("DPO", "SimPO")) else []
    lines += ["| Setting | Value |", "|---|---|"]
    for name in names:
        group, _, key = name.rpartition(".")
        value = (args.get(group, {}) if group else args).get(key)
        if value is not None:  # an optimizer of the user's is named after its file
            lines.append(f"| `{name}` | {re.split('[:/]', str(value))[-1]} |")

    folder = _logged_in(run)
    records = read_records(folder / layout.METRICS_FILE) if folder else []
    records = [each for each in records if each.keys() & _METRICS.keys()]
    first = records[0] if records and records[0]["step"] == 0 else {}
    last = next((each for each in records if each["step"] == progress["step"]), manifest.get("metrics", {}))
    shown = _METRICS | {name: f"`{name}`" for name in last if re.fullmatch(r"tasks/[\w-]+/[\w,-]+", name)}
    results = [
        f"| {title} | {'' if first.get(name) is None else f'{first[name]:.4f}'} | {last[name]:.4f} |"
        for name, title in shown.items()
        if last.get(name) is not None
    ]
    return lines + (["", "| On held-out data | Before | After |", "|---|---|---|", *results] if results else [])
