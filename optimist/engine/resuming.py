"""What may and may not differ between a checkpoint and the run that goes on from it."""

import dataclasses
from typing import Any

import yaml

from args import PretrainArgs, UsageError
from optimist.engine.folder import CONFIG_FILE, RunFolder

_NEW_RUN = "start a new run from its weights with --initial_checkpoint_dir {0} --out_dir NEW_FOLDER"
_WAYS_ON = {
    "optimizer": "branch with --resume {0} --out_dir NEW_FOLDER --fresh_optimizer true",
    "seed": "branch with --resume {0} --out_dir NEW_FOLDER",
    "model": "start a new run in another --out_dir",
    "tokenizer": "start a new run in another --out_dir",
}


def check_same(folder: RunFolder, identity: dict[str, Any]) -> None:
    """Refuses to resume where a part of `identity` is not the checkpoint's."""
    if folder.checkpoint is None:
        return
    for name, now in identity.items():
        before = folder.checkpoint.manifest["identity"][name]
        if isinstance(now, dict):  # a later version may know more fields
            now = {key: now.get(key) for key in before}
        if now != before:
            opaque = name in ("tokenizer", "corpus")
            detail = "" if opaque else f" ({'; '.join(_differences(before, now))})"
            way_on = _WAYS_ON.get(name, _NEW_RUN).format(folder.checkpoint.folder)
            raise UsageError(
                f"cannot resume {folder.checkpoint.folder}: the {name} has changed{detail}. "
                f"Change it back, or {way_on}."
            )


def changed_arguments(folder: RunFolder, args: PretrainArgs) -> list[str]:
    if folder.checkpoint is None:
        return []
    before = yaml.safe_load((folder.checkpoint.folder / CONFIG_FILE).read_text(encoding="utf-8"))
    now = dataclasses.asdict(args)
    compared = [key for key in now if key in before and key not in ("out_dir", "resume", "fresh_optimizer")]
    return _differences({key: before[key] for key in compared}, {key: now[key] for key in compared})


def _differences(before: Any, now: Any, name: str = "") -> list[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        keys = dict.fromkeys([*before, *now])
        return [line for key in keys for line in _differences(before.get(key), now.get(key), f"{name}.{key}")]
    return [] if before == now else [f"{name[1:]} from {before} to {now}".strip()]
