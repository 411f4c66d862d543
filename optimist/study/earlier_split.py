"""A study that a release began goes on with that release's split, so that its finished runs still count."""

from contextlib import suppress
from pathlib import Path

from args import UsageError
from optimist.migrations.config import added_options
from optimist.storage.layout import CONFIG_FILE
from optimist.study.candidates import StudyContext, with_each_arm
from optimist.study.pool import run_directory
from optimist.study.spec import Study
from optimist.utils import console, refusals

_EARLIER = added_options(2) | {"data.built_in": True}


def open_context(study: Study, runs_dir: Path) -> StudyContext:
    """A study's file states no version, so it is told by its first trial being among a release's runs."""
    is_open = study.arms[study.baseline].args.data.split_by is None
    if is_open and any(map(_is_of_a_release, runs_dir.glob("[!.]*"))):
        with suppress(UsageError), console.muted(), refusals.resuming():
            context = StudyContext(with_each_arm(study, _EARLIER))
            trials = [context.trial_args(each, each.search.next_trial()) for each in context.candidates]
            if any(_is_of_a_release(run_directory(runs_dir, args, context.inputs)) for args in trials):
                return context
    return StudyContext(study)


def _is_of_a_release(run: Path) -> bool:
    return (run / CONFIG_FILE).is_file() and b"split_by" not in (run / CONFIG_FILE).read_bytes()
