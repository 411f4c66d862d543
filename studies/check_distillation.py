"""Compares a distilled student with the same student trained on the text alone, for the same steps.

A seed gives both students the same initial weights and samples. A run that is in `--out_dir` already is not repeated.
"""

import argparse
import contextlib
import io
import json
import statistics
from pathlib import Path

import optimist

SHARED = {"model_name": "optimist-tiny", "train.global_batch_size": 16, "train.max_seq_length": 128}
SHARED |= {"eval.max_samples": 512, "eval.max_new_tokens": 0, "logger_name": "none", "resume": "auto"}
TEACHER = {"n_layer": 4, "n_embd": 96, "intermediate_size": 256, "vocab_size": 1024}
STUDENT = {"n_layer": 2, "n_embd": 64, "intermediate_size": 176, "vocab_size": 1024}


def final_loss(folder: Path, options: dict) -> float:
    if not (folder / "final").exists():
        with contextlib.redirect_stdout(io.StringIO()):
            optimist.pretrain(optimist.load_config("pretrain", overrides=SHARED | options | {"out_dir": folder}))
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--out_dir", type=Path, default=Path("out/distillation"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--teacher_steps", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    optimist.keep_freed_memory()

    teacher, data = options.out_dir / "teacher", {"data.path": options.corpus}
    loss = final_loss(teacher, data | {"model_config": TEACHER, "train.max_steps": options.teacher_steps})
    print(f"The teacher: {loss:.3f}", flush=True)
    student = data | {"model_config": STUDENT, "train.max_steps": options.steps, "tokenizer_dir": teacher}
    for name, objective in {
        "text": {},
        "distilled": {"objective": {"name": "distill", "teacher": str(teacher)}},
    }.items():
        found = [
            final_loss(options.out_dir / f"{name}-{options.steps}-{seed}", student | objective | {"seed": seed})
            for seed in options.seeds
        ]
        print(f"{name}: {statistics.mean(found):.3f}, from", *(f"{each:.3f}" for each in found), flush=True)


if __name__ == "__main__":
    main()
