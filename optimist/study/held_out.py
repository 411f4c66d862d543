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
    """Checks that the test data is held out. If there is none, half of the validation split becomes the test split."""
    if bool(args.data.val_path) != bool(study.test_path):
        raise UsageError("data.val_path and the study's test_path must both be set: one to tune on, one to test on.")
    with console.muted():
        folders = [find_splits(path, args.data, "data.path") for path, _ in args.data.mixture() if path]
        tuning = [source for sources in find_run_files(args.data).validation.values() for source in sources]
        test = held_out_files(args.data, study.test_path, "test_path", "test") if study.test_path else []
    if study.test_path:
        parts = ([source for folder in folders for source in folder.train], tuning, test)
        for one, other in itertools.combinations(({source.path.resolve() for source in part} for part in parts), 2):
            shared = one & other
            if shared:
                raise UsageError(f"{min(shared)} is in two of data.path, data.val_path and test_path. Separate them.")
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
    args = study.arms[study.baseline].args
    with console.muted():
        confirmation = find_splits(study.confirm_path, args.data, "confirm_path")
        found = find_run_files(args.data)
        test = held_out_files(args.data, study.test_path, "test_path", "test") if study.test_path else []
    others = itertools.chain(*found.train.values(), *found.validation.values(), test)
    shared = {each.path.resolve() for each in others} & {each.path.resolve() for part in confirmation for each in part}
    if shared:
        raise UsageError(f"{min(shared)} is in confirm_path and in the study's other data. Separate them.")
    moved = with_held_out_data(with_options(args, {"data.path": study.confirm_path}), study)
    return {"data.path": moved.data.path, "data.split": moved.data.split}
