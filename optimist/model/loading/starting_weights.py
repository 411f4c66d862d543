"""Holds a resumed run to the weights that it started from, without needing them to exist any more."""

import os
from pathlib import Path

import yaml

from args import RunArgs, UsageError
from optimist.model.adapters.lora import Adapter
from optimist.model.loading import checkpoints, locating
from optimist.model.loading.backends import LoadOptions
from optimist.model.loading.state_dict import LazyStateDict
from optimist.storage import hub, layout

Record = dict[str, str]
"""The `name` and the `fingerprint` of a run's starting weights, as checkpoints store them."""


def describe(args: RunArgs, weights: LazyStateDict) -> Record:
    return {"name": hub.absolute_name(locating.starting_name(args)[0]), "fingerprint": weights.fingerprint()}


def stored_record(checkpoint: Path) -> Record | None:
    """A release stored none."""
    return layout.manifest_of(checkpoint).get("starting_weights")


def is_from_scratch(checkpoint: Path) -> bool:
    """Whether it is of a run that started from random weights."""
    if layout.manifest_of(checkpoint).get("identity", {}).get("recipe") != "pretrain":
        return False
    return not yaml.safe_load((checkpoint / layout.CONFIG_FILE).read_text(encoding="utf-8"))["initial_checkpoint_dir"]


def has_the_same_name(args: RunArgs, checkpoint: Path) -> bool:
    """The folder of that name may be gone by now, or hold a later model. The run still means the one that it had."""
    name, option = locating.starting_name(args)
    saved = yaml.safe_load((checkpoint / layout.CONFIG_FILE).read_text(encoding="utf-8"))
    if not args.starting_weights() or (args.starting_weights(), args.revision) == (
        saved.get(option),
        saved.get("revision"),
    ):
        return True
    adapter = Adapter.from_checkpoint(checkpoint)
    earlier = {saved.get(option) and hub.absolute_name(saved[option]), adapter and adapter.base}
    earlier.add((stored_record(checkpoint) or {}).get("name"))
    return not earlier.isdisjoint([hub.absolute_name(name), os.path.realpath(os.path.expanduser(name))])


def check_unchanged(args: RunArgs, checkpoint: Path, options: LoadOptions) -> None:
    """For a run that trains all its weights. Under another name, they must be the same weights."""
    if has_the_same_name(args, checkpoint):
        return
    name, option = locating.starting_name(args)
    record = stored_record(checkpoint)
    if record:
        weights = checkpoints.open_weights(
            checkpoints.find_model(name, option, options, args.model_name), None, options
        )
        if weights.fingerprint() == record["fingerprint"]:
            return
    raise UsageError(
        f"cannot resume {checkpoint}: the base model has changed, to {name}. The checkpoint has all the weights, so "
        f"leave --{option} out. To train from {name}, start a new run in another --out_dir.",
        option,
    )
