"""Has a release write one small sample of everything that users store, for the tests of later versions.

    python scripts/store_release_samples.py 212bcfb

The samples go to tests/stored/COMMIT/. Its expected.json has each finished model's loss as that release measured it,
and the training losses with which that release ended each stopped run.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from compare_with_release import ROOT, extract_release, write_data

WORKSPACE = Path("/tmp/optimist-samples")  # adapters and caches store absolute paths, which tests must know

COMMON = (
    "--train.global_batch_size 4 --train.max_steps 4 --train.lr_warmup_steps 1 --train.save_interval 2 "
    "--train.keep_checkpoints 1 --eval.interval 2 --eval.max_iters 2 --eval.max_new_tokens 0 --logger_name none "
    "--optim.name adamw --optim.learning_rate 0.02"
)
MODEL = (
    "--data.path text-0.jsonl --train.max_seq_length 16 --model_name optimist-tiny --model_config.n_layer 1 "
    "--model_config.n_head 2 --model_config.n_embd 4 --model_config.intermediate_size 8 --model_config.vocab_size 257"
)
FINETUNE = f"finetune {COMMON} --checkpoint_dir run --data.split 3,1"
LORA = f"{FINETUNE} --data.path examples-0.jsonl --lora.r 2"
STOP = "--train.max_time 1e-9"
FINISHED = {
    "run": f"pretrain {COMMON} {MODEL} --eval.keep_best val_loss",
    "native-adapter": LORA,
    "transformers-adapter": f"{LORA} --model_backend transformers",
}
STOPPED = {
    "mirrored": f"pretrain {COMMON} {MODEL} --seed 1 --mirror mirror {STOP}",
    "dpo": f"{FINETUNE} --data.path pairs.jsonl --objective.name dpo {STOP}",
}
STUDY = """title: Two arms
seeds: 3
tune: {max_trials: 3}
arms:
  adamw: {optim.name: adamw}
  sgd: {optim.name: sgd}
"""
STUDY_FLAGS = f"{MODEL} --data.split 80,10,10 --train.max_steps 2 --train.global_batch_size 4 --logger_name none"


def write_samples(release: Path) -> None:
    environment = os.environ | {"PYTHONPATH": str(release), "OPTIMIST_CACHE": "cache", "OMP_NUM_THREADS": "1"}

    def optimist(line: str, status: int = 0) -> str:
        command = [sys.executable, "-m", "optimist", *line.split()]
        process = subprocess.run(command, cwd=WORKSPACE, env=environment, capture_output=True, text=True)
        if process.returncode != status:
            raise SystemExit(f"optimist {line}\n{process.stdout}{process.stderr}")
        return process.stdout

    write_data(WORKSPACE)
    for unused in ("examples-1", "questions", "poisoned"):
        (WORKSPACE / f"{unused}.jsonl").unlink()
    examples = map(json.loads, (WORKSPACE / "examples-0.jsonl").read_text().splitlines())
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in examples]
    (WORKSPACE / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))

    expected = {}
    for name, line in FINISHED.items():
        optimist(f"{line} --out_dir {name}")
        expected[name] = json.loads(optimist(f"evaluate {name} --data.path text-1.jsonl --json"))["loss"]
    for name, line in STOPPED.items():
        optimist(f"{line} --out_dir {name}", status=75)
        shutil.copytree(WORKSPACE / name, WORKSPACE / "ended")
        optimist(f"{line.split()[0]} --out_dir ended --resume true")
        rows = map(json.loads, (WORKSPACE / "ended/metrics.jsonl").read_text().splitlines())
        expected[name] = [row["loss"] for row in rows if row["step"]]
        shutil.rmtree(WORKSPACE / "ended")
    (WORKSPACE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")

    (WORKSPACE / "study.yaml").write_text(STUDY)
    optimist(f"compare --config study.yaml --out_dir study --workers 1 {STUDY_FLAGS}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    commit = parser.parse_args().commit
    WORKSPACE.mkdir()
    try:
        with tempfile.TemporaryDirectory() as temporary:
            extract_release(commit, Path(temporary, "code"))
            write_samples(Path(temporary, "code"))
        left_out = shutil.ignore_patterns("models", "*.png", "*.pdf", ".*.lock")  # large, or empty
        shutil.copytree(WORKSPACE, ROOT / "tests/stored" / commit, ignore=left_out)
    finally:
        shutil.rmtree(WORKSPACE)


if __name__ == "__main__":
    main()
