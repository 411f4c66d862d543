"""Which checkpoint a run resumes from, and what may differ between the two."""

import dataclasses
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

from args import LENGTH_LIMITS, LORA_BLOCK_TARGETS, WARMUP_UNITS, RunArgs, UsageError
from optimist.checkpoint.format import Checkpoint, OpenCheckpoint
from optimist.checkpoint.logs import read_records
from optimist.checkpoint.run_dir import RunDirectory, lock_directory, newest_valid, own_checkpoint_folders, step_of
from optimist.checkpoint.verification import checkpoint_opener
from optimist.config.defaults import is_unset
from optimist.config.sources import public_options, read_file
from optimist.distributed.collectives import all_gather, sync_errors
from optimist.distributed.strategy import Strategy
from optimist.distributed.watchdog import watch_work
from optimist.migrations.config import added_options
from optimist.storage import run_owner
from optimist.storage.layout import BEST, CONFIG_FILE, EVENTS_FILE, METRICS_FILE, checkpoint_folders, step_in
from optimist.storage.mirror import Mirror
from optimist.utils.text import differences
from optimist.utils.urls import is_url, without_credentials

STRATEGY_KEY = "federation"  # in a checkpoint's identity
_NEW_RUN = "start a new run from its weights with --{option} {checkpoint} --out_dir NEW_FOLDER"
_FIXES = {
    "corpus": "continue from the start of the new one with --reset_data_position true",
    "train.max_seq_length": "branch with --resume {checkpoint} --out_dir NEW_FOLDER",
    "base model": "name the folder that it is in now with --checkpoint_dir",
    "optimizer": "branch with --resume {checkpoint} --out_dir NEW_FOLDER --fresh_optimizer true",
    "seed": "branch with --resume {checkpoint} --out_dir NEW_FOLDER",
    "model": "start a new run in another --out_dir",
    "tokenizer": "start a new run in another --out_dir",
}


@contextmanager
def open_run_directory(strategy: Strategy, args: RunArgs, recipe: str) -> Iterator[RunDirectory]:
    """Locks the directory and picks the checkpoint to resume from. Nothing in it is changed yet."""
    fabric = strategy.fabric
    subdir = strategy.checkpoint_subdir
    source = Path(args.resume).expanduser() if isinstance(args.resume, str) and args.resume != "auto" else None
    path = Path(args.out_dir).expanduser() if args.out_dir else None
    if path is None and source and (source / EVENTS_FILE).exists():
        path = source
    with ExitStack() as stack:
        found = None
        watch = watch_work(args.train.stall_timeout, "looking for a checkpoint")
        with watch, sync_errors(fabric), checkpoint_opener(strategy) as open_checkpoint:
            if fabric.is_global_zero:
                locked = stack.enter_context(lock_directory(path, recipe))
                found = _find_checkpoint(locked, args, source, open_checkpoint=open_checkpoint)
                if args.fresh_optimizer and not found.is_branch:
                    raise UsageError("fresh_optimizer is for a branch: --resume CHECKPOINT --out_dir NEW_FOLDER.")
                check_identity(found, {"recipe": recipe, STRATEGY_KEY: strategy.identity()})
                open_mirror(found, args)
        run_dir: RunDirectory = fabric.broadcast(found)  # type: ignore[assignment]
        if subdir is None:
            yield dataclasses.replace(run_dir, is_writer=fabric.is_global_zero)
            return

        # Each rank has checkpoints of its own. A kill may fall between their saves, so they take the newest in common.
        with sync_errors(fabric):
            if subdir:
                path = stack.enter_context(lock_directory((path or run_dir.path) / subdir, recipe))
                if source:
                    source = source / subdir if (source / subdir).exists() else source.parent / subdir / source.name
                run_dir = _find_checkpoint(path, args, source)
        while True:
            steps = set(all_gather(fabric, run_dir.checkpoint.step if run_dir.checkpoint else 0))
            if len(steps) == 1:
                break
            with sync_errors(fabric):
                if run_dir.checkpoint and run_dir.checkpoint.step > min(steps):
                    run_dir = _find_checkpoint(run_dir.path, args, source, latest=min(steps))
        yield run_dir


def open_mirror(run_dir: RunDirectory, args: RunArgs) -> Mirror | None:
    """The run's mirror, if it may write there. A run that had one must name it again, or turn it off."""
    resumed = run_dir.own_checkpoint
    if args.mirror:
        mirror = Mirror(str(args.mirror))
        mirror.check(run_dir.owner, run_dir.id, resumed.manifest if resumed else None, args.resume == "auto")
        return mirror
    if args.mirror is None and resumed and not run_owner.is_copy(run_dir.owner):
        has_config = (run_dir.path / CONFIG_FILE).exists()
        saved = read_file((run_dir.path if has_config else resumed.folder) / CONFIG_FILE)
        url = next((setting.value for setting in saved if setting.key == "mirror"), None)
        if url:
            if not is_url(url) and not url.startswith(("~", "file://")):
                url = os.path.join(resumed.manifest.get("launch", {}).get("working_directory", ""), url)
            raise UsageError(
                f"this run is mirrored to {without_credentials(url)}. Name that again with --mirror, or turn it off "
                "with --mirror false.",
                "mirror",
            )
    return None


def _find_checkpoint(
    path: Path,
    args: RunArgs,
    source: Path | None,
    latest: float = math.inf,
    open_checkpoint: OpenCheckpoint = Checkpoint.open,
) -> RunDirectory:
    owner = run_owner.open_owner(path)
    run_owner.check_folders_can_be_made(path, args.logger_name)
    empty = RunDirectory(path, owner, run_owner.id_for_this_launch(owner))
    if not owner.written:  # it holds no run, so whatever it holds is the user's
        run_owner.check_nothing_is_in_the_way(owner, None, (), [BEST])
    run_dir = _select_checkpoint(empty, args.resume, source, latest, open_checkpoint)
    step = None
    checkpoint_files = ()
    if run_dir.own_checkpoint:
        step = run_dir.own_checkpoint.step
        checkpoint_files = run_dir.own_checkpoint.manifest["files"]
    if not run_dir.superseded or step is not None:
        run_owner.check_nothing_is_in_the_way(owner, step, checkpoint_files, [BEST] if args.eval.best_metric() else [])
    return run_dir


def _select_checkpoint(
    run_dir: RunDirectory, resume: bool | str, source: Path | None, latest: float, open_checkpoint: OpenCheckpoint
) -> RunDirectory:
    path = run_dir.path
    own = own_checkpoint_folders(path, run_dir.owner)
    has_events = (path / EVENTS_FILE).exists()
    holds_a_run = own or has_events or any((path / name).exists() for name in (METRICS_FILE, CONFIG_FILE))
    occupied = UsageError(f"{path} already holds a run. Continue it with --resume true, or choose another --out_dir.")
    if source is None:
        candidates = own if resume else []
    elif not source.is_dir():
        raise UsageError(f"resume: there is no folder {source}. Give true, false, auto or a checkpoint.", "resume")
    elif source.samefile(path) and own:
        candidates = own
    else:
        candidates = checkpoint_folders(source) if (source / EVENTS_FILE).exists() else [source]
    candidates = [folder for folder in candidates if step_of(folder) <= latest]

    if not candidates:
        ever_saved = "checkpoint" in _event_names(path)
        if resume == "auto" and ever_saved:
            raise UsageError(f"the run in {path} saved checkpoints, but they are gone. Choose another --out_dir.")
        if resume and resume != "auto":
            raise UsageError(f"resume: {source or path} holds no checkpoint. --resume auto would start a new run.")
        if resume == "auto" and _is_unsaved_branch(path):
            raise UsageError(f"{path} is a branch with no checkpoint yet. Start it again from its parent's checkpoint.")
        if has_events and not (own or resume or ever_saved):
            raise UsageError(f"{path} already holds a run, which saved nothing. --resume auto starts it again.")
        if holds_a_run and not (resume and has_events):
            raise occupied
        return dataclasses.replace(run_dir, superseded=tuple(own))

    checkpoint, damaged = newest_valid(candidates, open_checkpoint)
    run_dir = dataclasses.replace(run_dir, checkpoint=checkpoint)
    if run_dir.is_branch:
        if own or (holds_a_run and not _is_unsaved_branch(path)):
            raise occupied
        return run_dir
    later = [other for other in own if other not in damaged and step_of(other) > checkpoint.step]
    best = run_dir.owner.manifest(BEST)
    if source is not None and later and best and step_in(best) > checkpoint.step:  # this run may never reach it again
        later.append(path / BEST)
    return dataclasses.replace(run_dir, superseded=(*damaged, *later))


def _is_unsaved_branch(path: Path) -> bool:
    """A branch that died before its first checkpoint can only be started again."""
    events = _event_names(path)
    return "branch" in events and "checkpoint" not in events


def _event_names(path: Path) -> set[Any]:
    return {event.get("event") for event in read_records(path / EVENTS_FILE)}


def check_identity(run_dir: RunDirectory, identity: dict[str, Any]) -> None:
    """Refuses to resume where a part of `identity` is not the checkpoint's."""
    if run_dir.checkpoint is None:
        return
    stored = run_dir.checkpoint.manifest["identity"]
    folder = run_dir.checkpoint.folder
    for name, now in identity.items():
        before = stored.get(name)
        if isinstance(now, dict) and isinstance(before, dict):  # a later version may know more fields
            now = {key: now.get(key) for key in before}
        if now != before:
            is_hash = name in ("tokenizer", "corpus", "base model")
            detail = "" if is_hash else f" ({'; '.join(differences(before, now)[:5])})"
            option = "checkpoint_dir" if identity.get("recipe", stored["recipe"]) == "finetune" else None
            fix = _FIXES.get(name, _NEW_RUN).format(checkpoint=folder, option=option or "initial_checkpoint_dir")
            if name == "corpus" and "train.max_seq_length" in stored and not run_dir.is_branch:
                fix += f". For another mixture of the same corpora, branch with --resume {folder} --out_dir NEW_FOLDER"
            raise UsageError(f"cannot resume {folder}: the {name} has changed{detail}. Change it back, or {fix}.")


def has_other_validation(run_dir: RunDirectory, fingerprint: str) -> bool:
    """Whether the run's earlier validation losses were measured on other samples. A release did not record them."""
    checkpoint = run_dir.own_checkpoint
    return checkpoint is not None and checkpoint.manifest.get("validation", fingerprint) != fingerprint


def has_new_optimizer(checkpoint: Checkpoint, args: RunArgs) -> bool:
    return args.fresh_optimizer and args.optim.name not in ("auto", saved_arguments(checkpoint)["optim"]["name"])


def derived_options(checkpoint: Checkpoint, args: RunArgs) -> dict[str, Any]:
    """The checkpoint's values of the options that `args` leave to be derived. A run derives them only once."""
    saved = saved_arguments(checkpoint)
    size = getattr(args, "size", None)
    if size and size != saved.get("size"):
        raise UsageError(f"cannot resume {checkpoint.folder} with another size. Start a new run in another --out_dir.")
    options = ["optim.name", "optim.schedule", "train.save_interval", "eval.interval", "eval.initial_validation"]
    options += ["eval.max_iters", "train.z_loss"]
    if args.lora.r and saved.get("lora", {}).get("r"):
        options += ["lora.alpha", *(f"lora.{target}" for target in LORA_BLOCK_TARGETS)]
    if not has_new_optimizer(checkpoint, args):
        options += ["optim.learning_rate", "optim.weight_decay", "optim.embedding_weight_decay"]
    if saved.get("derive_defaults"):
        options += ["optim.decay_fraction", "model_config.init_std"]
        if not has_new_optimizer(checkpoint, args):
            options += ["optim.embedding_lr_ratio", "optim.head_lr_ratio", "optim.beta1", "optim.min_lr"]
    if size:
        options += ["train.global_batch_size", *(f"model_config.{name}" for name in saved["model_config"])]

    # Each list is taken whole, if `args` set none of it.
    alternatives = [*([option] for option in options), [f"train.{unit}" for unit in WARMUP_UNITS]]
    if size:
        alternatives.append([f"train.{limit}" for limit in LENGTH_LIMITS])
    values: dict[str, Any] = {}
    for option in ("data.split_by", "eval.weight_by"):
        if is_unset(args, option):
            values[option] = _saved_value(saved, option)
    for group in alternatives:
        if all(is_unset(args, option) for option in group):
            values |= {option: _saved_value(saved, option) for option in group}
    if all(values.get(f"train.{unit}", 0) is None for unit in WARMUP_UNITS):
        values["train.lr_warmup_steps"] = 0
    if values.get("model_config.init_std", 0) is None:
        del values["model_config.init_std"]
    if hasattr(args, "derive_defaults"):
        values["derive_defaults"] = saved.get("derive_defaults", False)
    return values


def _saved_value(saved: dict[str, Any], option: str) -> Any:
    group, name = option.split(".")
    return (saved[group] or {}).get(name)


def changed_arguments(checkpoint: Checkpoint, args: RunArgs) -> list[str]:
    before, now = saved_arguments(checkpoint), public_options(args)
    compared = [
        key
        for key in now
        if key in before and key not in ("out_dir", "resume", "fresh_optimizer", "allow_code_change", "mirror")
    ]
    for group in (
        key for key in compared if isinstance(now[key], dict) and dataclasses.is_dataclass(getattr(args, key))
    ):
        # An option that was added after the checkpoint was saved had its default then.
        before[group] = dataclasses.asdict(type(getattr(args, group))()) | before[group]
    if not args.lora.r:  # a release listed an adapter's defaults all the same
        compared = [key for key in compared if key != "lora"]
    if args.optim.cooldown_steps is None:  # a cooldown goes on without being named again
        before["optim"] |= {"cooldown_steps": None, "cooldown_shape": args.optim.cooldown_shape}
    return differences({key: before[key] for key in compared}, {key: now[key] for key in compared})


def saved_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    return read_saved_arguments(checkpoint.folder)


def read_saved_arguments(folder: Path) -> dict[str, Any]:
    saved = yaml.safe_load((folder / CONFIG_FILE).read_text(encoding="utf-8"))
    for option, value in added_options(saved.get("format_version", 1)).items():
        group, name = option.split(".")
        saved[group][name] = value
    return saved
