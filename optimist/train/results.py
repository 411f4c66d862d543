"""What a finished run says about its model. It claims no more than the validation samples show."""

import math
from collections.abc import Mapping
from typing import Any

from optimist.checkpoint.logs import read_records
from optimist.interfaces import Outcome
from optimist.storage.layout import BEST, EVENTS_FILE, METRICS_FILE
from optimist.train.trainer import Trainer
from optimist.utils import console
from optimist.utils.intervals import wilson_interval

SMALL_CHANGE = 0.02  # of the loss at the start


def print_results(trainer: Trainer, outcome: Outcome) -> None:
    first = next(read_records(outcome.out_dir / METRICS_FILE), {})
    start = first if first.get("step") == 0 else {}
    events = read_records(outcome.out_dir / EVENTS_FILE)
    if any(event.get("event") == "validation_changed" for event in events):  # the start was measured on other data
        start = {}
    now, sizes, on_pairs = outcome.validation, trainer.validation_sizes, trainer.args.trains_on_pairs()

    def from_start(metric: str, form: str) -> str:
        return "" if start.get(metric) is None else f", from {start[metric]:{form}} at the start"

    if "val_loss" in now:
        is_cross_entropy = not (on_pairs or trainer.args.objective.on_policy)
        perplexity = f" (perplexity {math.exp(min(now['val_loss'], 700)):,.4g})" if is_cross_entropy else ""
        console.say(f"\nValidation loss {now['val_loss']:.4f}{perplexity}{from_start('val_loss', '.4f')}")
    for metric in _of_each_set("val_loss", now):
        console.say(f"  {_set_name(metric)}: {now[metric]:.4f}{from_start(metric, '.4f')}")
    if "val_bpb" in now:
        console.say(f"That is {now['val_bpb']:.4f} bits per byte, which compares between tokenizers")
    for metric in ["val_accuracy", *_of_each_set("val_accuracy", now)]:
        if metric in now and metric in sizes:
            title = f"  {_set_name(metric)}:" if "/" in metric else "Validation accuracy"
            accuracy = _describe_accuracy(now[metric], sizes[metric], "pair" if on_pairs else "question")
            console.say(f"{title} {accuracy}{from_start(metric, '.1%')}")
    if "val_reward" in now:
        bounds = f"{now['val_reward_low']:.3f} to {now['val_reward_high']:.3f}"
        interval = f"{console.plural(sizes['val_reward'], 'prompt')}; 95% interval {bounds}"
        console.say(f"\nHeld-out reward {now['val_reward']:.3f} ({interval}){from_start('val_reward', '.3f')}")
    if "val_kl" in now:
        console.say(f"KL divergence from the teacher {now['val_kl']:.4f}{from_start('val_kl', '.4f')}")
    if "val_margin" in now:
        console.say(f"The chosen reply's reward is {now['val_margin']:+.3g} from the rejected one's, on average")
    best = outcome.best
    if best and best.value is not None:
        console.say(
            f"The best {best.metric} was {best.value:.4f}, at step {best.step:,} of {outcome.step:,}: see {BEST}/."
        )
    if trainer.data.validation_overlap:
        console.say(f"These figures flatter the model, with {trainer.data.validation_overlap}.")
    if "val_loss" in now and start.get("val_loss"):
        _say_if_unimproved(start, now, trainer.args.optim.learning_rate)


def _describe_accuracy(accuracy: float, count: int, noun: str) -> str:
    low, high = wilson_interval(accuracy, count)
    right = f"{round(accuracy * count, 1):,.12g} of {console.plural(count, noun)}"
    return f"{accuracy:.1%} ({right}; 95% interval {low:.1%} to {high:.1%})"


def _say_if_unimproved(start: Mapping[str, Any], now: Mapping[str, float], learning_rate: float) -> None:
    """One set may be there to show forgetting, so the one that improved most decides."""
    metrics = [metric for metric in ("val_loss", *_of_each_set("val_loss", now)) if start.get(metric)]
    change = min(now[metric] / start[metric] - 1 for metric in metrics)
    if change > SMALL_CHANGE:
        console.say(
            f"The run made the model worse. Try --optim.learning_rate {learning_rate / 3:.1g}, or fewer epochs."
        )
    elif change > -SMALL_CHANGE:
        console.say(
            f"The run barely moved the model: its validation loss changed by {change:+.1%}. "
            f"Try more data or epochs, or --optim.learning_rate {learning_rate * 3:.1g}."
        )


def _of_each_set(metric: str, validation: Mapping[str, float]) -> list[str]:
    return [name for name in validation if name.startswith(f"{metric}/")]


def _set_name(metric: str) -> str:
    return console.printable(metric.partition("/")[2])
