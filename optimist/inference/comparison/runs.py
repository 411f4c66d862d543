"""What two runs can be compared by, besides their models: their curves and their settings."""

import io
from pathlib import Path
from typing import Any

from optimist.checkpoint.logs import read_records
from optimist.checkpoint.resume import read_saved_arguments
from optimist.storage import layout
from optimist.utils.text import flattened

COLORS = ("#d9730d", "#2463c9")  # the baseline's and the model's
MAX_POINTS = 200


def are_runs(checkpoints: list[Path]) -> bool:
    """Of one recipe, since pretraining's curve and settings say nothing about a finetuning run's."""
    recipes = {layout.manifest_of(each).get("identity", {}).get("recipe") for each in checkpoints}
    return len(recipes) == 1 and None not in recipes


def different_settings(checkpoints: list[Path]) -> list[tuple[str, Any, Any]]:
    before, after = (dict(flattened(read_saved_arguments(each))) for each in checkpoints)
    names = (name for name in before | after if name not in ("out_dir", "resume", "format_version"))
    return [(name, before.get(name), after.get(name)) for name in names if before.get(name) != after.get(name)]


def draw_curves(checkpoints: list[Path]) -> bytes | None:
    """As a PNG file, by tokens, in case the batch sizes differ. None unless both are still in their runs."""
    import numpy as np
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    runs = [run for run in map(layout.run_of, checkpoints) if run]
    if len(runs) < 2:
        return None
    figure = Figure(figsize=(10, 3.4), dpi=130, layout="constrained")
    panels = figure.subplots(1, 2, sharex=True)
    for axes, (metric, title) in zip(
        panels, {"loss": "Training loss", "val_loss": "Validation loss"}.items(), strict=True
    ):
        for run, checkpoint, label, color in zip(runs, checkpoints, ("baseline", "model"), COLORS, strict=True):
            last = layout.step_in(layout.manifest_of(checkpoint))
            records = (each for each in read_records(run / layout.METRICS_FILE) if each["step"] <= last)
            points = [(each.get("tokens", 0), each[metric]) for each in records if each.get(metric) is not None]
            if points:
                means = [part.mean(0) for part in np.array_split(np.array(points), min(len(points), MAX_POINTS))]
                axes.plot(*np.array(means).T, "-" if metric == "loss" else "o-", markersize=3, color=color, label=label)
        axes.set(title=title, xlabel="tokens")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.lines:
            axes.legend(frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
