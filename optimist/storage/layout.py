"""The names in a run directory and in its mirror, and how to tell a run by its content. It does not import torch."""

import itertools
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from optimist.storage.folders import Folder, LocalFolder
from optimist.storage.ownership import DISCARDED, MANIFEST_FILE, RECORD_FILE, Owner, read_manifest

TEMPLATES_FOLDER = "additional_chat_templates"  # where transformers saves a tokenizer's named templates
NAMED_TEMPLATES = f"{TEMPLATES_FOLDER}/*.jinja"
CONFIG_FILE = "config.yaml"
EVENTS_FILE = "events.jsonl"
METRICS_FILE = "metrics.jsonl"
PROVENANCE_FILE = "provenance.jsonl"
COMPLETIONS_FILE = "completions.jsonl"
PLOT_FILE = "loss.png"
WANDB_ID_FILE = "wandb-id.txt"
LOCK_FILE = ".lock"
CODE_FOLDER = "code"
FINAL = "final"
BEST = "best"

_TENSOR_FILE = re.compile(r".*\.(pth|pt|lora|distcp)")
_WEIGHTS_FILE = re.compile(r"lit_model\.pth.*|.*\.distcp|(adapter_|pytorch_)?model.*\.(safetensors|bin)")
_TAKEN_NAMES = re.compile(
    rf"(step|participant)-.*|{FINAL}(-\d{{8}}.*)?|base-[0-9a-f]{{8}}|{DISCARDED}|{CODE_FOLDER}|tensorboard|csv|wandb"
)


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def is_step(name: str) -> bool:
    return bool(re.fullmatch(r"step-\d+", name))


def step_named(name: str) -> int:
    return int(name.removeprefix("step-"))


def steps_newest_first(names: Iterable[str]) -> list[str]:
    return sorted(filter(is_step, names), key=step_named, reverse=True)


def checkpoint_folders(run: Path) -> list[Path]:
    """The steps, newest first, and then final/. They may be damaged, or not the run's."""
    folders = [run / name for name in (*steps_newest_first(LocalFolder(run).list()), FINAL)]
    return [folder for folder in folders if looks_like_a_checkpoint(LocalFolder(folder).list())]


def is_earlier_final(name: str) -> bool:
    return bool(re.fullmatch(rf"{FINAL}-\d{{8}}(-\d+)?", name))


def earlier_final_name(owner: Owner, step: int) -> str:
    """Where a model that was once final/ stays."""
    name = f"{FINAL}-{step:08d}"
    return owner.free_name(itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2))))


def base_name(fingerprint: str) -> str:
    """Where an adapter's run keeps the model with that fingerprint."""
    return f"base-{fingerprint[:8]}"


def is_base(name: str) -> bool:
    return bool(re.fullmatch(r"base-[0-9a-f]{8}", name))


def is_taken(name: str) -> bool:
    return bool(_TAKEN_NAMES.fullmatch(name))


def is_free_for_a_checkpoint(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w-]*", name)) and not is_taken(name)


def is_tensor_file(name: str) -> bool:
    return bool(_TENSOR_FILE.fullmatch(name))


def weights_among(names: Iterable[str]) -> str | None:
    """A run in a model's folder would change what that folder's name means."""
    return min(filter(_WEIGHTS_FILE.fullmatch, names), default=None)


def step_in(manifest: dict[str, Any]) -> int:
    return manifest.get("progress", {}).get("step", 0)


def looks_like_a_checkpoint(names: Iterable[str]) -> bool:
    """It may be damaged. A folder that was pruned, and still holds the user's notes, is none."""
    return any(name == MANIFEST_FILE or is_tensor_file(name) for name in names)


def is_damaged_step(folder: Folder, name: str) -> bool:
    """In a run's own folder, such a one is taken for the run's, though only to be set aside."""
    return is_step(name) and looks_like_a_checkpoint(folder.list(name)) and read_manifest(folder, name) is None


def first_record(path: Path) -> dict[str, Any]:
    """Of a JSONL file. Empty if there is none."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        record = json.loads(file.readline(1 << 20))
        if isinstance(record, dict):
            return record
    return {}


def has_events_of_a_run(path: Path) -> bool:
    event = first_record(path / EVENTS_FILE)
    return event.get("event") in ("start", "branch", "resume") and "step" in event


def is_run_directory(path: Path) -> bool:
    return has_events_of_a_run(path) or _kind_of(path) in ("run", "mirror")


def _kind_of(path: Path) -> str | None:
    with suppress(OSError, ValueError, AttributeError):
        return json.loads((path / RECORD_FILE).read_bytes()).get("kind")
    return None


def run_of(checkpoint: Path) -> Path | None:
    """The run directory that a checkpoint is in, if any."""
    parent = checkpoint.resolve().parent
    parent = parent.parent if parent.name == DISCARDED else parent
    return parent if is_run_directory(parent) else None


def manifest_of(checkpoint: Path) -> dict[str, Any]:
    """Empty if it has none, or a damaged one."""
    return read_manifest(LocalFolder(checkpoint), ".") or {}


def any_checkpoint(folder: Path) -> Path | None:
    """The folder if it is a checkpoint, or else one of the run that it holds."""
    return next(filter(manifest_of, (folder, *checkpoint_folders(folder))), None) if folder.is_dir() else None


def same_run(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two manifests without a run's id may be of one run. A run can change only its corpus."""
    identities = [manifest.get("identity", {}) | {"corpus": None} for manifest in (one, other)]
    return identities[0] == identities[1]
