"""A study's folder: whether it is this study's, and replacing its results."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from args import UsageError
from optimist.config.sources import public_options
from optimist.storage import layout
from optimist.storage.folders import LocalFolder
from optimist.storage.ownership import Owner, new_id
from optimist.study.candidates import StudyContext
from optimist.study.design import Study
from optimist.study.report import REPORT_FILES
from optimist.study.results import EQUAL_STEPS, RESULTS_FILE
from optimist.study.runs import NOT_IN_NAME, flatten_options
from optimist.utils import console, files

_FILES = [*REPORT_FILES, RESULTS_FILE]
# A study's search sets these, or its machine does.
_NOT_COMPARED = {"optim.learning_rate", "optim.min_lr", "optim.groups", "seed", "kernel", *NOT_IN_NAME}


class StudyFolder:
    """The same study may have more seeds, trials, arms or sizes, and edited code. Any other is refused.

    Args:
        contexts: By the subfolder that takes its results. A study without sizes has only "".
    """

    def __init__(self, path: Path, study: Study, contexts: Mapping[str, StudyContext]) -> None:
        self.path = path
        self.study = study
        self.contexts = contexts

    def obstacle(self) -> str | None:
        """Why the study cannot write here, if it cannot."""
        names = [Path(subfolder, name).as_posix() for subfolder in {"", *self.contexts} for name in _FILES]
        if problem := foreign_content(self._open_owner(), self.path, names):
            return problem
        for subfolder in sorted({"", *self.contexts}):
            results = self._results(subfolder)
            difference = self._difference(results, subfolder) if results else None
            if difference:
                return f"{self.path / subfolder / RESULTS_FILE} is another study's: {difference}"
        return None

    def claim(self) -> None:
        self.owner = self._open_owner()
        self.owner.claim("study", self.owner.id or new_id())

    @contextmanager
    def writing(self, subfolder: str) -> Iterator[Path]:
        """Yields a folder whose files replace the subfolder's earlier results."""
        with self.owner.staging("report") as staging:
            yield staging
            self.owner.install_files(staging, subfolder, _FILES)

    def _open_owner(self) -> Owner:
        owner = Owner(LocalFolder(self.path))
        if owner.kind == "study":
            owner.finish_moves()
        if owner.id is None:  # a release kept no record, so its results stand for the files beside them
            for subfolder in filter(self._results, {"", *self.contexts}):
                for name in _FILES:
                    owner.adopt_file(Path(subfolder, name).as_posix())
        return owner

    def _results(self, subfolder: str) -> dict[str, Any] | None:
        with suppress(OSError, ValueError):
            results = json.loads((self.path / subfolder / RESULTS_FILE).read_bytes())
            if isinstance(results, dict) and {"format_version", "title", "baseline"} <= results.keys():
                return results
        return None

    def _difference(self, results: dict[str, Any], subfolder: str) -> str | None:
        context = self.contexts.get(subfolder)
        study = context.study if context else self.study
        # The default title is the path of the study's file, as it was typed.
        if Path(results["title"]).name != Path(study.title).name:
            return f"its title is {results['title']!r}"
        if results["baseline"] != study.baseline:
            return f"its baseline is {results['baseline']!r}"
        if ("sizes" in results) != (context is None):
            return "only one of the two has sizes"
        if context is None:
            gone = [name for name, size in results["sizes"].items() if size["folder"] not in self.contexts]
            return f"it has the size {gone[0]!r}" if gone else None
        return _difference_in_arms(results, context)


def foreign_content(owner: Owner, path: Path, names: Iterable[str]) -> str | None:
    """Why a study cannot write those files there, whichever study it is."""
    if owner.kind not in (None, "study") or layout.is_run_directory(path):
        return f"{path} holds a run"
    file = next(filter(None, map(owner.foreign_file, names)), None)
    return f"the study would overwrite {file}, which is not as a study wrote it" if file else None


def _difference_in_arms(results: dict[str, Any], context: StudyContext) -> str | None:
    if results.get("inputs", context.fingerprint()) != context.fingerprint():
        return "it ran on other data, starting weights or devices"
    ignored = _NOT_COMPARED if "inputs" in results else _NOT_COMPARED - {"data.path"}
    for name, views in results["arms"].items():
        if name not in context.at_equal_steps:
            return f"it has the arm {name!r}"
        stored = views[EQUAL_STEPS]
        candidate = context.at_equal_steps[name]
        if results["tuning_seed"] != candidate.args.seed:
            return f"its seed is {results['tuning_seed']}"
        tuned = {*candidate.arm.tuned_fields, *(key for trial in stored["trials"] for key in trial["settings"])}
        skipped = ignored | {".".join(key.split(".")[:2]) for key in tuned}
        now = flatten_options(json.loads(json.dumps(public_options(context.held_out(candidate.args)))))
        for key, value in flatten_options(stored["config"]).items():
            if key not in skipped and now.get(key, value) != value:
                return f"its arm {name!r} has {key} {value}, not {now[key]}"
    return None


@contextmanager
def open_study_folder(
    path: Path, study: Study, contexts: Mapping[str, StudyContext], may_rename: bool
) -> Iterator[StudyFolder]:
    """Locks it, and claims it for the study."""
    for number in itertools.count(1):
        folder = StudyFolder(path if number == 1 else path.with_name(f"{path.name}-{number}"), study, contexts)
        with locked(folder.path):
            obstacle = folder.obstacle()
            if obstacle is None:
                folder.claim()
                yield folder
                return
        if not may_rename:
            raise UsageError(f"{obstacle}. Choose another --out_dir. The same --runs_dir reuses finished runs.")
        console.say(f"This study needs a folder of its own, since {obstacle}.")


def locked(path: Path) -> ExitStack:
    lock = ExitStack()
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.enter_context(files.locked(path / layout.LOCK_FILE, timeout=0))
    except Timeout as error:
        raise UsageError(f"another study is writing {path}. Wait for it, or choose another --out_dir.") from error
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}.") from error
    return lock
