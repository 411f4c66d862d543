"""Each corpus's tokens and epochs in each stage of a mixture, for the run summary and for `optimist plan`."""

from collections.abc import Mapping, Sequence
from typing import Any

from optimist.data.stages import Stage
from optimist.utils import console


def stage_figures(
    stages: Sequence[Stage], end: int, length: int, corpora: Mapping[str, tuple[str, int | None]]
) -> list[dict[str, Any]]:
    """`corpora` has each key's name, and its tokens if they are known. Stages that take no samples are left out."""
    figures = []
    for stage, stop in zip(stages, [*(min(end, each.start) for each in stages[1:]), end], strict=True):
        if stop <= stage.start:
            continue
        after, rows = stage.taken_before(stop), []
        for key, weight in stage.weights.items():
            name, size = corpora[key]
            tokens = (after[key] - stage.taken.get(key, 0)) * length
            share = weight / sum(stage.weights.values())
            rows.append({"name": name, "share": share, "tokens": tokens, "epochs": size and tokens / size})
        figures.append({"first_sample": stage.start, "samples": stop - stage.start, "corpora": rows})
    return figures


def stage_lines(figures: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """None for a single stage."""
    lines = {}
    for number, stage in enumerate(figures if figures[1:] else (), start=1):
        rows = [f"{console.plural(stage['samples'], 'sample')}, after {stage['first_sample']:,}"]
        for corpus in stage["corpora"]:
            epochs = "" if corpus["epochs"] is None else f" = {corpus['epochs']:,.2f} epochs"
            rows.append(f"{corpus['name']}: {corpus['share']:.0%}, {console.count(corpus['tokens'])} tokens{epochs}")
        lines[f"Stage {number}"] = f"\n{'':<10}".join(rows)
    return lines
