"""What a run says when it ends."""

import math
import shlex

from args import RunArgs
from optim.catalog import users_code
from optimist import console
from optimist.checkpoint.logs import METRICS_FILE, read_records
from optimist.checkpoint.run_dir import BEST, FINAL
from optimist.engine.task import Outcome


def say_how_to_go_on(args: RunArgs, outcome: Outcome, recipe: str) -> None:
    console.say(f"\nStopped by {outcome.stopped_by} after step {outcome.step:,}, and saved. To go on:")
    names = ("devices", "num_nodes", "strategy", "shard_size", "tensor_parallel")
    options = {name: getattr(args, name) for name in names if getattr(args, name) != getattr(RunArgs, name)}
    options = {"out_dir": outcome.out_dir, "resume": "true", **options}
    options |= users_code(args.optim.name, args.optim.hint_method)
    console.say(
        f"  optimist {recipe}" + "".join(f" --{key} {shlex.quote(str(value))}" for key, value in options.items())
    )


def say_results(outcome: Outcome) -> None:
    first = next(read_records(outcome.out_dir / METRICS_FILE), {})
    before = first if first.get("step") == 0 else {}

    def start(metric: str, form: str) -> str:
        return "" if before.get(metric) is None else f", from {before[metric]:{form}} at the start"

    if (loss := outcome.val_loss) is not None:
        console.say(
            f"\nValidation loss {loss:.4f} (perplexity {math.exp(min(loss, 700)):,.4g}){start('val_loss', '.4f')}"
        )
    if "val_accuracy" in outcome.validation:
        console.say(f"Validation accuracy {outcome.validation['val_accuracy']:.1%}{start('val_accuracy', '.1%')}")
    if (best := outcome.best) and best.value is not None:
        console.say(
            f"The best {best.metric} was {best.value:.4f}, at step {best.step:,} of {outcome.step:,}: see {BEST}/."
        )


def say_where(outcome: Outcome, what: str, *commands: str) -> None:
    """Each command has {} in place of the final checkpoint."""
    console.say(
        f"\nEverything is in {outcome.out_dir}: {FINAL}/ ({what}), loss.png, metrics.jsonl and config.yaml. Try:"
    )
    for command in commands:
        console.say(f"  optimist {command.replace('{}', shlex.quote(str(outcome.out_dir / FINAL)), 1)}")
