"""Pairs two models' results on lm-evaluation-harness's tasks, document by document."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from optimist.inference.comparison import paired
from optimist.inference.comparison.findings import Finding, Findings

Results = dict[str, Any]


def compare_results(
    ours: Results, theirs: Results, aggregations: Mapping[str, Mapping[str, Callable[..., float]]], findings: Findings
) -> dict[str, dict[str, Any]]:
    """By task and metric. Both results have their `samples`, and `aggregations` are each task's by metric."""
    differences: dict[str, dict[str, Any]] = {}
    for task, values in ours["results"].items():
        for key, value in values.items():
            metric, _, used_filter = key.partition(",")
            if not used_filter or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            items = [_items(each, task, metric, used_filter) for each in (ours, theirs)]
            if all(isinstance(item, int | float) for item in items[0]) and np.isclose(
                np.mean(items[0] or np.nan), value
            ):
                difference = paired.of_means(*(np.array(each, float) for each in items))
            elif metric in aggregations.get(task, {}):
                difference = paired.by_bootstrap(items[0], items[1], aggregations[task][metric])
            else:  # a group that weights its tasks in its own way
                difference = paired.Difference(value, theirs["results"][task][key])
            is_higher = ours.get("higher_is_better", {}).get(task, {}).get(metric)
            name = key.removesuffix(",none")
            findings.rows.append(
                Finding(task, name, len(items[0]), difference, None if is_higher is None else not is_higher)
            )
            differences.setdefault(task, {})[name] = {
                "value": difference.value,
                "baseline": difference.baseline,
                "difference": difference.value - difference.baseline,
                "difference_low": difference.low,
                "difference_high": difference.high,
            }
    return differences


def _items(results: Results, task: str, metric: str, used_filter: str) -> list[Any]:
    """Each document's. A group has those of its tasks."""
    samples = (each for each in results["samples"].get(task, ()) if each["filter"] == used_filter and metric in each)
    own = [each[metric] for each in sorted(samples, key=lambda each: each["doc_id"])]
    inner = results.get("group_subtasks", {}).get(task, ())
    return own + [item for name in inner for item in _items(results, name, metric, used_filter)]
