"""Trains in file order on a text with a stretch of noise in it, guarded and unguarded, and draws both runs."""

import argparse
import random
import string
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from optimist.checkpoint.logs import read_records
from optimist.config.parse import parse
from optimist.storage.layout import EVENTS_FILE, METRICS_FILE
from optimist.utils import console
from pretrain import pretrain

STEPS, BYTES_A_STEP, FIRST_POISONED, POISONED = 300, 16 * 64, 205, 12
FLAGS = (
    f"--train.max_steps {STEPS} --train.global_batch_size 16 --train.max_seq_length 64 --data.shuffle false "
    "--model_config.n_layer 2 --model_config.vocab_size 257 --train.save_interval 50 --eval.interval 5 "
    "--eval.max_iters 2 --eval.max_new_tokens 0 --logger_name none --optim.name oftrl"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="half a megabyte or more")
    parser.add_argument("figure", type=Path)
    options = parser.parse_args()
    text, cut = (
        options.text.read_text(encoding="utf-8").encode("ascii", "ignore").decode(),
        FIRST_POISONED * BYTES_A_STEP,
    )
    noise = "".join(random.Random(0).choices(string.digits + string.ascii_uppercase, k=POISONED * BYTES_A_STEP))
    figure = Figure(figsize=(7, 3.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    with tempfile.TemporaryDirectory() as folder:
        for name, part in {
            "clean": text[:-40000],
            "poisoned": text[:cut] + noise + text[cut:-40000],
            "val": text[-40000:],
        }.items():
            Path(folder, f"{name}.txt").write_text(part)
        for name, guarded in (("poisoned", False), ("poisoned", True), ("clean", False)):
            label, run = f"{name}, {'un' * (not guarded)}guarded", Path(folder, f"{name}-{guarded}")
            paths = [f"--data.path={folder}/{name}.txt", f"--data.val_path={folder}/val.txt", f"--out_dir={run}"]
            with console.muted():
                outcome = pretrain(parse([*FLAGS.split(), *paths, f"--guard.enabled={guarded}"]))
            curve = [(row["step"], row["val_loss"]) for row in read_records(run / METRICS_FILE) if "val_loss" in row]
            axes.plot(*zip(*curve, strict=True), ":" if name == "clean" else "-", label=label)
            events = [event["event"] for event in read_records(run / EVENTS_FILE)]
            print(
                f"{label}: validation loss {outcome.val_loss:.3f} at the end, and up to "
                f"{max(loss for step, loss in curve if step >= FIRST_POISONED):.3f} from the noise on; "
                f"{events.count('skip')} skips and {events.count('rollback')} rollbacks"
            )
    axes.set(xlabel="step", ylabel="validation loss (nats per byte)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(options.figure)


if __name__ == "__main__":
    main()
