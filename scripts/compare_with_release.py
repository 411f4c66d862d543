"""Checks that this checkout trains exactly as a release does, and finishes the runs that the release left unfinished.

    python scripts/compare_with_release.py 212bcfb

The release trains small runs on this machine, under every strategy. This checkout trains each again from the config
that the release saved. Their metrics, weights, optimizer state, checkpoint records and events must be equal bit for
bit. It needs git, and takes a few minutes.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIMINGS = ("tokens_per_s", "step_time_s", "memory_gb", "time")

COMMON = (
    "--train.global_batch_size 5 --train.micro_batch_size 2 --train.max_steps 8 --train.lr_warmup_steps 2 "
    "--train.keep_checkpoints 1 --eval.interval 2 --eval.max_iters 2 --eval.max_new_tokens 0 --logger_name none "
    "--optim.learning_rate 0.02 --compile false --resume auto"
)
PRETRAIN = (
    f"pretrain {COMMON} --data.path text-0.jsonl --train.max_seq_length 16 --model_name optimist-tiny "
    "--model_config.n_layer 1 --model_config.n_head 2 --model_config.n_embd 4 --model_config.intermediate_size 8 "
    "--model_config.vocab_size 257 --optim.name oftrl --kernel torch"
)
NOISY = f"{PRETRAIN} --model_config.dropout 0.1 --optim.random_scaling exponential"
FINETUNE = f"finetune {COMMON} --checkpoint_dir base --data.path examples-0.jsonl --data.split 3,1"
LORA = f"{FINETUNE} --lora.r 2 --lora.head --lora.mlp --lora.dropout 0.1"
GUARD = (
    f"{PRETRAIN} --data.path poisoned.jsonl --data.val_path text-1.jsonl --data.shuffle false --guard.enabled "
    "--guard.window 5 --guard.patience 2 --guard.lr_factor 0.5 --train.max_steps 30 --train.save_interval 10 "
    "--optim.learning_rate 0.1 --optim.schedule constant --guard.threshold 3 --guard.max_rollbacks 9"
)
MIXTURE = '[{"path":"text-0.jsonl","weight":2},{"path":"text-1.jsonl","weight":1}]'
ROUNDS = "--strategy federated --train.round_steps 3"

# Each run's processes, the step after which it is left unfinished, and its command line.
RUNS = {
    "one-device": (1, 3, f"{NOISY} --optim.name omuon --train.tie_embeddings --train.batch_ramp [1,2,6]"),
    "mixture": (1, 3, f"{NOISY} --data.path {MIXTURE} --train.goldfish_k 3 --train.skip_steps 5 --eval.patience 9"),
    "fp16": (1, 3, f"{NOISY} --precision 16-mixed --loss_scale.initial 1e6 --loss_scale.window 2"),
    "bf16": (1, 3, f"{NOISY} --precision bf16-true --optim.name adamw --train.activation_checkpointing"),
    "cheating": (1, 3, f"{NOISY} --optim.hint_method cheating --log.diagnostics_interval 2"),
    "rollback": (1, 22, GUARD),
    "finetune": (1, 3, f"{FINETUNE} --data.path questions.jsonl --eval.keep_best val_accuracy"),
    "lora": (1, 3, LORA),
    "qlora": (1, 3, f"{LORA} --quantize bnb.nf4 --precision bf16-mixed"),
    "ddp": (2, 3, f"{NOISY} --strategy ddp --gradient_predivide 4 --train.batch_ramp [1,2,6]"),
    "fsdp": (2, 3, f"{NOISY} --strategy fsdp --precision 16-mixed --loss_scale.applies_to sum --loss_scale.initial 8"),
    "fsdp-8bit": (2, 3, f"{NOISY} --strategy fsdp --optim.state_bits 8"),
    "fsdp-lora": (2, 3, f"{LORA} --strategy fsdp"),
    "fsdp-rollback": (2, 22, f"{GUARD} --strategy fsdp"),
    "federated": (2, 4, f"{LORA} {ROUNDS} --data.path examples-{{rank}}.jsonl --federated.outer_optimizer nesterov"),
    "federated-text": (2, 4, f"{NOISY} {ROUNDS} --data.path text-{{rank}}.jsonl --optim.hint_method cheating"),
    "ddp-4": (4, 3, f"{NOISY} --strategy ddp"),
    "hsdp": (4, 3, f"{NOISY} --strategy hsdp --shard_size 2 --optim.name adamw"),
    "pipeline": (2, 3, f"{NOISY} --pipeline_parallel 2 --model_config.n_layer 2"),
    "transformers": (1, 3, f"{LORA} --model_backend transformers"),
    "derived": (1, 3, f"{PRETRAIN} --optim.name osoap --optim.learning_rate null"),
    "fsdp-tensor": (
        4,
        3,
        f"{NOISY} --strategy fsdp --tensor_parallel 2 --optim.name omuon --log.diagnostics_interval 2",
    ),
}


def write_data(folder: Path) -> None:
    rng = random.Random(0)

    def sentence() -> str:
        return " ".join(rng.choices(["the", "cat", "sees", "a", "dog", "river"], k=rng.randint(2, 9)))

    def write(name: str, rows: list[dict]) -> None:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    for rank, count in enumerate((24, 9)):
        write(f"text-{rank}", [{"text": sentence()} for _ in range(3 * count)])
        write(f"examples-{rank}", [{"prompt": sentence(), "completion": sentence()} for _ in range(count)])
    write("questions", [{"question": sentence(), "choices": ["cat", "dog"], "answer": "AB"[n % 2]} for n in range(24)])
    write("poisoned", [{"text": text} for text in ("a cat " * 294, "0123456789" * 24, "a cat " * 400)])


def train(lines: list[str]) -> None:
    """In a worker. It uses only names that every release has."""
    import torch.distributed as dist

    from optimist.cli.main import main

    # One process group serves all the runs.
    destroy, dist.destroy_process_group = dist.destroy_process_group, lambda group=None: group and destroy(group)
    for line in lines:
        if main(line.split()) not in (0, 75):
            raise SystemExit(f"optimist {line}")
    if dist.is_initialized():
        destroy()


def launch(code: Path, folder: Path, lines: list[tuple[int, str]]) -> None:
    variables = dict(PYTHONPATH=str(code), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", OPTIMIST_CACHE="cache")
    for processes in sorted({processes for processes, _ in lines}):
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = [*torchrun, f"--nproc-per-node={processes}"] if processes > 1 else []
        own = json.dumps([line for count, line in lines if count == processes])
        command = [sys.executable, *launcher, Path(__file__).resolve(), "--worker", own]
        result = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
        if result.returncode:
            raise SystemExit(result.stdout[-2000:] + result.stderr[-6000:])


def extract_release(revision: str, folder: Path) -> None:
    folder.mkdir(parents=True)
    archive = subprocess.run(["git", "archive", revision], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)


def record_release(revision: str, folder: Path) -> None:
    """Trains each run to its end in finished/, and again part of the way in unfinished/."""
    code = folder / "code"
    extract_release(revision, code)
    write_data(folder)
    lines = [(1, f"{PRETRAIN} --out_dir base --model_config.n_embd 8 --train.tie_embeddings")]
    for name, (processes, steps, line) in RUNS.items():
        lines.append((processes, f"{line} --out_dir finished/{name}"))
        lines += [(processes, f"{line} --out_dir unfinished/{name} --train.max_time 1e-9")] * steps
    launch(code, folder, lines)


def contents(run: Path) -> dict:
    """All of a finished run that does not depend on the clock or on where it was stopped."""
    import torch

    def plain(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return str(value.dtype), value.flatten().view(torch.uint8).numpy().tobytes()
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items() if key not in TIMINGS}
        return value

    def records(name: str) -> list:
        """To 12 digits, which is more than fp32 has. The order of a sum in fp64 changes the 16th."""
        lines = (run / name).read_text().splitlines()
        return [plain(json.loads(line, parse_float=lambda text: f"{float(text):.12g}")) for line in lines]

    found = {
        "metrics": records("metrics.jsonl"),
        "events": [event for event in records("events.jsonl") if event["event"] in ("skip", "rollback", "early_stop")],
    }
    for checkpoint in (*run.glob("**/final"), *run.glob("**/best")):
        name, manifest = checkpoint.relative_to(run), json.loads((checkpoint / "checkpoint.json").read_text())
        found |= {f"{name} has {file}": True for file in manifest["files"]}  # a later version may add files
        found |= {f"{name} {key}": plain(manifest[key]) for key in ("progress", "identity", "choices", "metrics")}
        for path in (*checkpoint.glob("*.pth*"), *checkpoint.glob("*.pt")):
            found[f"{name}/{path.name}"] = plain(torch.load(path, weights_only=True))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revision", help="the release's commit")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument(
        "--keep", type=Path, help="a folder in which to keep the release's runs, and to find them again"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        release, checkout = (options.keep or Path(temporary, "release")).resolve(), Path(temporary, "checkout")
        if not release.exists():
            record_release(options.revision, release)
        shutil.copytree(release, checkout, ignore=shutil.ignore_patterns("code", "finished"))
        chosen = {name: RUNS[name] for name in options.only}
        lines = []
        for name, (processes, _, line) in chosen.items():
            saved = shutil.copy(release / "finished" / name / "config.yaml", checkout / f"{name}.yaml")
            lines.append((processes, f"{line.split()[0]} --config {saved} --out_dir finished/{name}"))
            lines.append((processes, f"{line} --out_dir unfinished/{name}"))
        launch(ROOT, checkout, lines)

        differences = {}
        for name in chosen:
            expected = contents(release / "finished" / name)
            for kind, label in (("finished", "from the start"), ("unfinished", "resumed")):
                found = contents(checkout / kind / name)
                differences[f"{name}, {label}"] = [key for key in expected if found.get(key) != expected[key]]
    for name, keys in differences.items():
        print(f"{name:<34}{'DIFFERS in ' + ', '.join(keys) if keys else 'bit for bit'}")
    return int(any(differences.values()))


if __name__ == "__main__":
    sys.exit(train(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--worker"] else main())
