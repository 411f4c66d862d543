"""A schedule's learning rate and batch size at single steps, and as a figure."""

from pathlib import Path

from args import UsageError
from optimist.planning.schedule import TrainingSchedule


def values_at(schedule: TrainingSchedule, step: int) -> dict[str, float]:
    samples = schedule.samples_after(step)
    return {"lr": schedule.learning_rate(step, samples), "batch_size": samples - schedule.samples_after(step - 1)}


def plot_schedule(schedule: TrainingSchedule, path: Path) -> None:
    from matplotlib.figure import Figure

    corners = {1, schedule.warmup_steps, schedule.decay_steps, schedule.first_full_batch_step, schedule.total_steps}
    spread = range(1, schedule.total_steps, max(1, schedule.total_steps // 500))
    steps = sorted(step for step in corners.union(spread) if 1 <= step <= schedule.total_steps)
    points = [values_at(schedule, step) for step in steps]
    figure = Figure(figsize=(7, 4.5), dpi=130, layout="constrained")
    for axes, (name, label) in zip(
        figure.subplots(2, sharex=True), (("lr", "learning rate"), ("batch_size", "global batch")), strict=True
    ):
        axes.plot(steps, [point[name] for point in points])
        axes.set(ylabel=label, ylim=(0, 1.05 * max(point[name] for point in points) or 1))
        axes.grid(alpha=0.25)
    axes.set(xlabel="step")
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"--plot: cannot write {path}: {error}") from error
