"""What may and may not differ between a checkpoint and the run that goes on from it."""

import dataclasses
from typing import Any

import yaml

from args import RunArgs, UsageError
from optimist.checkpoint.format import Checkpoint
from optimist.checkpoint.run_dir import CONFIG_FILE, RunDirectory
from optimist.distributed.topology import find_topology

_NEW_RUN = "start a new run from its weights with --{1} {0} --out_dir NEW_FOLDER"
_WAYS_ON = {
    "corpus": "go on from the start of the new one with --reset_data_position true",
    "base model": "name the folder that it is in now with --checkpoint_dir",
    "optimizer": "branch with --resume {0} --out_dir NEW_FOLDER --fresh_optimizer true",
    "seed": "branch with --resume {0} --out_dir NEW_FOLDER",
    "model": "start a new run in another --out_dir",
    "tokenizer": "start a new run in another --out_dir",
}


def check_same(folder: RunDirectory, identity: dict[str, Any]) -> None:
    """Refuses to resume where a part of `identity` is not the checkpoint's."""
    if folder.checkpoint is None:
        return
    for name, now in identity.items():
        before = folder.checkpoint.manifest["identity"].get(name)
        if isinstance(now, dict) and isinstance(before, dict):  # a later version may know more fields
            now = {key: now.get(key) for key in before}
        if now != before:
            opaque = name in ("tokenizer", "corpus", "base model")
            detail = "" if opaque else f" ({'; '.join(differences(before, now))})"
            option = "checkpoint_dir" if identity.get("recipe") == "finetune" else "initial_checkpoint_dir"
            way_on = _WAYS_ON.get(name, _NEW_RUN).format(folder.checkpoint.folder, option)
            raise UsageError(
                f"cannot resume {folder.checkpoint.folder}: the {name} has changed{detail}. "
                f"Change it back, or {way_on}."
            )


def run_identity(args: RunArgs, folder: RunDirectory, recipe: str, parts: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint of this run must share with a run that resumes it. It refuses the folder's if that does not."""
    batch, outer = args.train.global_batch_size, args.federated.outer_optimizer
    federation = {"participants": find_topology(args).ranks, "global_batch_size": batch, "outer_optimizer": outer}
    identity = {"recipe": recipe, "federation": federation if args.strategy == "federated" else None, **parts}
    identity["corpus"] += "" if args.data.shuffle else " unshuffled"
    may_differ = ["corpus"] if resets_data_position(folder, args, identity["corpus"]) else []
    check_same(folder, {name: part for name, part in identity.items() if name not in may_differ})
    return identity


def resets_data_position(folder: RunDirectory, args: RunArgs, corpus: str) -> bool:
    """A requeued job repeats its flags, and must not reset again. Naming a checkpoint or new data always does."""
    if not (args.reset_data_position and folder.checkpoint):
        return False
    repeats = args.resume in (True, "auto") and _saved_arguments(folder.checkpoint)["reset_data_position"]
    return not repeats or corpus != folder.checkpoint.manifest["identity"]["corpus"]


def _saved_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    return yaml.safe_load((checkpoint.folder / CONFIG_FILE).read_text(encoding="utf-8"))


def changed_arguments(folder: RunDirectory, args: RunArgs) -> list[str]:
    if folder.checkpoint is None:
        return []
    before, now = _saved_arguments(folder.checkpoint), dataclasses.asdict(args)
    compared = [key for key in now if key in before and key not in ("out_dir", "resume", "fresh_optimizer")]
    return differences({key: before[key] for key in compared}, {key: now[key] for key in compared})


def differences(before: Any, now: Any, name: str = "") -> list[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        keys = dict.fromkeys([*before, *now])
        return [line for key in keys for line in differences(before.get(key), now.get(key), f"{name}.{key}")]
    return [] if before == now else [f"{name[1:]} from {before} to {now}".strip()]
