"""Runs a comparison: it opens the baseline, scores both models, and writes the page."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from args import ExampleArgs, UsageError
from optimist.inference.comparison import page as pages
from optimist.inference.comparison.findings import Findings
from optimist.inference.comparison.on_data import compare_on_data
from optimist.inference.comparison.on_tasks import compare_results
from optimist.inference.evaluate import Limits
from optimist.inference.loaded import LoadedModel
from optimist.inference.tasks import TaskOptions, run_tasks
from optimist.model.loading.lineage import starting_point
from optimist.model.spec import stored_backend


class Comparison:
    def __init__(self, model: LoadedModel, baseline: Any, page: str | os.PathLike[str] | None = None) -> None:
        self.model = model
        self.page = None if page is None else Path(page).expanduser()
        if self.page:
            pages.check_page(self.page)
        self.baseline = baseline if isinstance(baseline, LoadedModel) else _open(os.fspath(baseline), model)
        self.findings = Findings()

    def run(self, data: ExampleArgs | None, limits: Limits | None, tasks: TaskOptions | None) -> dict[str, Any]:
        """With both data and tasks, the tasks' results are under `tasks`."""
        if tasks:  # before any time is spent on the data
            tasks.check(self.model)
            tasks.check(self.baseline)
        results: dict[str, Any] = {}
        if data and limits:
            results = compare_on_data(self.model, self.baseline, data, limits, self.findings, self.page is not None)
        if tasks:
            results = results | {"tasks": self._on_tasks(tasks)} if results else self._on_tasks(tasks)
        if self.page:
            both = self.baseline, self.model
            pages.write_page(self.page, [each.name for each in both], [each.folder for each in both], self.findings)
            results["page"] = str(self.page)
        return results

    def _on_tasks(self, options: TaskOptions) -> dict[str, Any]:
        self.model.unload()
        theirs = run_tasks(self.baseline, options, with_samples=True)
        self.baseline.unload()
        ours = run_tasks(self.model, options, with_samples=True)
        differences = compare_results(ours, theirs, options.tasks.aggregations, self.findings)
        del ours["samples"]
        return ours | {"baseline_results": theirs["results"], "differences": differences}


def _open(name: str, model: LoadedModel) -> LoadedModel:
    """With the model's own options, as far as they suit it."""
    saved, location = model.saved, name
    if name == "base":
        start = starting_point(saved)
        if start is None:
            raise UsageError(
                f"--baseline base means the model that a run started from, and {model.name} has none. "
                "For a folder of that name, give ./base."
            )
        location = start
    is_users_own = any(stored_backend(Path(location, part)) == "factory" for part in ("", "final"))
    options = dataclasses.replace(saved.options, factory=saved.options.factory if is_users_own else None)
    try:
        baseline = LoadedModel(location, None, None, None, options, model.precision)
    except UsageError as error:
        raise UsageError(f"the baseline: {str(error).removeprefix('checkpoint: ')}") from error
    baseline.name = f"{location} (its base)" if name == "base" else name
    return baseline
