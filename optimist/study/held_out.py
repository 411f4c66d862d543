"""The data that a study keeps out of its tuning."""

import itertools
from typing import Any

from args import PretrainArgs, UsageError
from optimist.config.access import with_options
from optimist.data.run_files import find_run_files, held_out_files
from optimist.data.splits import find_splits
from optimist.study.design import Study
from optimist.utils import console


def with_held_out_data(args: PretrainArgs, study: Study) -> PretrainArgs:
    """If there is no test data, half of the validation split becomes the test split."""
    if bool(args.data.val_path) != bool(study.test_path):
        raise UsageError("data.val_path and the study's test_path must both be set: one to tune on, one to test on.")
    with console.muted():
        folders = [find_splits(path, args.data, "data.path") for path, _ in args.data.mixture() if path]
    train, validation, test_share = args.data.split_weights()
    has_own_files = not args.data.split and folders and all(folder.val and folder.test for folder in folders)
    if args.data.val_path or test_share or has_own_files:
        return args
    return with_options(args, {"data.split": [train, validation / 2, validation / 2]})


def on_test_data(args: PretrainArgs, study: Study) -> PretrainArgs:
    return with_options(args, {"data.val_path": study.test_path} if study.test_path else {"eval.part": "test"})


def confirmation_data(study: Study) -> dict[str, Any]:
    """The options that move a run to the study's second corpus, if it has one."""
    if not study.confirm_path:
        return {}
    moved = with_options(study.arms[study.baseline].args, {"data.path": study.confirm_path})
    data = with_held_out_data(moved, study).data
    return {"data.path": data.path, "data.split": data.split}


def check_separate(study: Study) -> None:
    """Refuses a file that serves two purposes."""
    if not (study.test_path or study.confirm_path):
        return
    data = study.arms[study.baseline].args.data
    with console.muted():
        folders = [find_splits(path, data, "data.path") for path, _ in data.mixture() if path]
        found = find_run_files(data)
        # `found` has the built-in data, but leaves out the training files that are also validated on.
        purposes = {
            "data.path": [*itertools.chain(*found.train.values(), *(folder.train for folder in folders))],
            "the validation data": [*itertools.chain(*found.validation.values())],
        }
        if study.test_path:
            purposes["test_path"] = held_out_files(data, study.test_path, "test_path", "test")
        if study.confirm_path:
            purposes["confirm_path"] = [*itertools.chain(*find_splits(study.confirm_path, data, "confirm_path"))]
    first_purpose: dict[object, str] = {}
    for purpose, sources in purposes.items():
        for source in sources:
            if (first := first_purpose.setdefault(source.identity(), purpose)) != purpose:
                raise UsageError(f"{source.path} is in both {first} and {purpose}. Separate them.")
