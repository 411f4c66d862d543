"""Checks and benchmarks the GPU paths, with no network, within ten minutes.

    python scripts/check_gpu.py                 # on a CUDA GPU
    python scripts/check_gpu.py --device cpu    # the same checks at toy sizes, which tests this script

Each check compares the GPU with something independent. A check that the time limit cuts off is reported as such. The
table at the end is for pasting into a report.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that it runs where the project is not installed
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

import torch
import torch.nn.functional as F
from lightning.fabric.plugins.environments.lightning import find_free_network_port

import optim
import optimist
from finetune import finetune
from optimist.checkpoint.logs import read_records
from optimist.config.parse import parse
from optimist.config.schema import FINETUNE
from optimist.kernels.loss import head_losses
from optimist.model import attention
from optimist.utils import console
from pretrain import pretrain

SHORT_RUN = "--optim.name oftrl --train.max_steps 8 --eval.max_iters 2 --eval.max_new_tokens 4 --logger_name none"
SHORT_RUN += " --data.built_in true --derive_defaults false"  # the tolerances are for a low learning rate


class NotApplicableError(Exception):
    pass


class Checks:
    def __init__(self, device: str, folder: Path, deadline: float) -> None:
        self.device, self.folder, self.deadline = device, folder, deadline
        self.on_gpu = device == "cuda"
        toy = "--model_config.n_layer 1 --model_config.n_embd 32 --train.max_seq_length 16"
        self.base = f"{SHORT_RUN} --accelerator {device} --devices 1 {'' if self.on_gpu else toy}"

    def train(self, name: str, flags: str) -> list[dict]:
        with console.muted():
            pretrain(parse([*f"{self.base} {flags}".split(), "--out_dir", str(self.folder / name)]))
        return list(read_records(self.folder / name / "metrics.jsonl"))

    def gap_to_the_cpu(self, rows: list[dict], tolerance: float, flags: str = "") -> str:
        reference = self.train(f"cpu{flags}", f"--accelerator cpu --precision 32-true --resume auto {flags}")
        gap = max(abs(row["loss"] - other["loss"]) for row, other in zip(rows, reference, strict=True))
        assert gap < tolerance, f"the losses differ by {gap}"
        return f"{gap:.1e}"

    def script(self, *words: str, **variables: str) -> str:
        options = dict(timeout=self.deadline - time.monotonic(), cwd=ROOT, env=os.environ | variables)
        result = subprocess.run([sys.executable, *words], capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return "\n" + result.stdout.rstrip()

    def check_fused_loss(self) -> str:
        rows, width, vocabulary = (8192, 768, 50304) if self.on_gpu else (64, 16, 500)
        head = torch.nn.Linear(width, vocabulary, device=self.device)
        hidden = torch.randn(rows, width, device=self.device, requires_grad=True)
        targets = torch.randint(vocabulary, (rows,), device=self.device)
        targets[::7] = -100
        inputs, worst = [hidden, head.weight, head.bias], {}
        expected = torch.autograd.grad(F.cross_entropy(head(hidden), targets, reduction="sum"), inputs)
        for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 2e-2), (torch.float16, 1e-2)):
            with torch.autocast(self.device, dtype, enabled=dtype != torch.float32):
                loss, _ = head_losses(hidden, head, targets, compiled=self.on_gpu)
            pairs = zip(torch.autograd.grad(loss, inputs), expected, strict=True)
            worst[dtype] = max(((found - wanted).norm() / wanted.norm()).item() for found, wanted in pairs)
            assert worst[dtype] < tolerance, worst
        return f"relative errors {worst}"

    def check_fused_optimizers(self) -> str:
        cases = [(optim.FTRL, {}), (optim.OFTRL, {}), (optim.OFTRL, {"hint_method": 19}), (optim.AOFTRL, {})]
        for optimizer_class, options in cases if self.on_gpu else cases[:1]:
            results = []
            for device, fused in ((self.device, True), ("cpu", False)):
                generator = torch.Generator().manual_seed(0)
                weight = torch.nn.Parameter(torch.randn(300, 70, generator=generator).to(device))
                optimizer = optimizer_class([weight], weight_decay=0.1, fused=fused, **options)
                for _ in range(5):
                    weight.grad = torch.randn(300, 70, generator=generator).to(device)
                    optimizer.step()
                results.append(weight.detach().cpu())
            torch.testing.assert_close(*results)
        return "they agree with the plain forms on the CPU"

    def check_precisions(self) -> str:
        tolerances = {"32-true": 1e-3, "bf16-mixed": 0.05, "bf16-true": 0.2, "16-mixed --loss_scale.initial 256": 0.05}
        gaps = {
            name.split()[0]: self.gap_to_the_cpu(self.train(name, f"--precision {name}"), tolerance)
            for name, tolerance in tolerances.items()
        }
        return f"largest gaps to fp32 on the CPU: {gaps}"

    def check_optimizer_family(self) -> str:
        cases = [
            "--optim.name omuon --optim.learning_rate 3e-3 --optim.hint_method cheating",
            "--optim.state_bits 8",
            "--optim.name adamw8bit",
        ]
        gaps = [self.gap_to_the_cpu(self.train(flags, f"--precision 32-true {flags}"), 0.05, flags) for flags in cases]
        return f"largest gaps to the CPU: {gaps}"

    def check_resume(self) -> str:
        flags = "--deterministic --model_config.dropout 0.1 --log.diagnostics_interval 4 --resume auto"
        whole = self.train("whole", flags)
        self.train("parts", f"{flags} --train.max_time 1e-9")
        assert [row["loss"] for row in self.train("parts", flags)] == [row["loss"] for row in whole]
        return "bit for bit"

    def check_finetuning(self) -> str:
        """Packed examples, with every method."""
        self.train("base", "")
        flags = f"--checkpoint_dir {self.folder / 'base'} --train.max_steps 3 --train.global_batch_size 4 --devices 1"
        flags += " --data.built_in true --data.prompt_style plain --eval.max_new_tokens 2 --logger_name none"
        gaps = {}
        for method in ("--lora.r 0", "--lora.r 4 --lora.head", "--lora.r 4 --quantize bnb.nf4-dq"):
            curves = []
            for name, device in (("tested", self.device), ("reference", "cpu")):
                folder = self.folder / f"{name} {method}"
                words = [*f"{flags} {method} --accelerator {device}".split(), "--out_dir", str(folder)]
                with console.muted():
                    finetune(parse(words, schema=FINETUNE))
                curves.append([row["loss"] for row in read_records(folder / "metrics.jsonl") if row["step"]])
            gaps[method] = max(abs(one - other) for one, other in zip(*curves, strict=True))
            assert gaps[method] < 0.05, gaps
        return f"largest gaps to fp32 on the CPU: {gaps}"

    def check_no_sync_per_micro_batch(self) -> str:
        if not self.on_gpu:
            raise NotApplicableError("a CPU has nothing to wait for")
        counts = []
        for size in (16, 2):
            with torch.profiler.profile() as profile:
                self.train(f"micro-{size}", f"--train.micro_batch_size {size} --eval.final_validation false")
            counts.append(sum(event.count for event in profile.key_averages() if "Synchronize" in event.key))
        assert 0 < counts[1] <= counts[0] + 8, f"{counts[0]} waits with 1 micro-batch a step, and {counts[1]} with 8"
        return f"{counts} waits with 1 and 8 micro-batches a step"

    def check_waits_in_a_step(self) -> str:
        if not self.on_gpu:
            raise NotApplicableError("a CPU has nothing to wait for")
        counts = []
        for steps in (4, 12):
            with torch.profiler.profile() as profile:
                self.train(f"waits-{steps}", f"--train.max_steps {steps} --data.mask_documents true")
            counts.append(sum(event.count for event in profile.key_averages() if "Synchronize" in event.key))
        assert counts[1] - counts[0] <= 8, f"{counts} waits in 4 and 12 steps"
        return f"{(counts[1] - counts[0]) / 8:g} in a step"

    def check_attention_by_lengths(self) -> str:
        flags = "--data.mask_documents true --model_config.n_query_groups 2 --model_config.sliding_window_size 8"
        gap = self.gap_to_the_cpu(self.train("lengths", flags), 0.05, flags)
        has_flash = any(attention._flash_kernels.values())
        assert has_flash or not self.on_gpu or torch.cuda.get_device_capability() < (8, 0), "flash attention fell back"
        return f"gap {gap}, {'with' if has_flash else 'without'} flash attention"

    def check_experts_and_stabilizers(self) -> str:
        flags = "--model_config.n_expert 8 --model_config.norm_qk true --train.z_loss 1e-3"
        return f"gap {self.gap_to_the_cpu(self.train('experts', flags), 0.05, flags)}"

    def check_compiled_run(self) -> str:
        if not self.on_gpu:
            raise NotApplicableError("the test suite covers it on a CPU")
        rows = self.train("compiled", "--compile true")
        return f"gap {self.gap_to_the_cpu(rows, 0.05)}, MFU {rows[-1].get('mfu', 'unknown on this GPU')}"

    def check_auto_micro_batch(self) -> str:
        if not self.on_gpu:
            raise NotApplicableError("a CPU does not probe")
        rows = self.train("auto", "--precision 32-true --train.micro_batch_size auto")
        manifest = json.loads((self.folder / "auto/final/checkpoint.json").read_text())
        return f"it chose {manifest['choices']['micro_batch_size']}; gap {self.gap_to_the_cpu(rows, 1e-3)}"

    def check_two_ranks(self) -> str:
        """Over NCCL. With one GPU the ranks share it, as two nodes: NCCL refuses that within a node."""
        if not self.on_gpu:
            raise NotApplicableError("the test suite covers it on a CPU")
        layouts = ("--strategy ddp", "--strategy fsdp --compile true", "--tensor_parallel 2", "--context_parallel 2")
        with ThreadPoolExecutor() as pool:
            curves = list(pool.map(self.train_on_two_ranks, layouts))
        gaps = {layout: self.gap_to_the_cpu(rows, 1e-3) for layout, rows in zip(layouts, curves, strict=True)}
        return f"on {min(2, torch.cuda.device_count())} of the GPUs, gaps {gaps}"

    def train_on_two_ranks(self, layout: str) -> list[dict]:
        flags = f"{self.base} --precision 32-true --train.micro_batch_size 3 --train.save_interval 4 {layout}".split()
        command = ["-m", "optimist", "pretrain", *flags, "--out_dir", str(self.folder / layout)]
        if torch.cuda.device_count() > 1:
            self.script(*command, "--devices=2")
        else:
            job = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(find_free_network_port()), NCCL_SOCKET_IFNAME="lo")
            nodes = [dict(job, NODE_RANK=rank, LOCAL_RANK="0", NCCL_HOSTID=f"node{rank}") for rank in "01"]
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda node: self.script(*command, "--num_nodes=2", **node), nodes))
        return list(read_records(self.folder / layout / "metrics.jsonl"))

    def check_speed_beside_litgpt(self) -> str:
        if not self.on_gpu:
            raise NotApplicableError("run scripts/benchmarks/training.py")
        flags = "--model pythia-160m --precision bf16-mixed --compile true --global-batch 64 --micro-batch 16"
        return self.script("scripts/benchmarks/training.py", *flags.split(), "--length=1024", "--steps=5")

    def check_optimizer_speed(self) -> str:
        if not self.on_gpu:
            raise NotApplicableError("run scripts/benchmarks/optimizer.py")
        return self.script("scripts/benchmarks/optimizer.py")

    def check_memory_estimate(self) -> str:
        if not self.on_gpu:
            raise NotApplicableError("run scripts/benchmarks/memory.py")
        return self.script("scripts/benchmarks/memory.py")


def outcome_of(check: Callable[[], str], deadline: float) -> tuple[str, str]:
    if time.monotonic() >= deadline:
        return "cut off", ""
    try:
        return "passed", check()
    except NotApplicableError as reason:
        return "skipped", str(reason)
    except subprocess.TimeoutExpired:
        return "cut off", ""
    except Exception:
        return "FAILED", "\n" + traceback.format_exc()


def main(suite: type[Checks] = Checks, description: str = __doc__) -> int:
    names = [name.removeprefix("check_") for name in vars(suite) if name.startswith("check_")]
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--seconds", type=float, default=540, help="the time limit")
    parser.add_argument("--json", type=Path, help="a file for the outcomes")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    device = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    title = f"Optimist {optimist.__version__} and torch {torch.__version__} on {device}"
    print(title)

    deadline, outcomes = time.monotonic() + options.seconds, {}
    with tempfile.TemporaryDirectory() as folder:
        checks = suite(options.device, Path(folder), deadline)
        for name in options.only:
            started = time.monotonic()
            status, details = outcomes[name] = outcome_of(getattr(checks, f"check_{name}"), deadline)
            print(f"{status:<8}{name} ({time.monotonic() - started:.0f} s) {details}", flush=True)
    print(f"\n{title}\n\n| Check | Outcome | Details |\n|---|---|---|")
    for name, (status, details) in outcomes.items():
        lines = details.strip().replace("|", "/").splitlines()
        print(f"| {name} | {status} | {'<br>'.join(lines[-1:] if status == 'FAILED' else lines[:12])} |")
    if options.json:
        options.json.write_text(json.dumps(outcomes, indent=2))
    return int(any(status not in ("passed", "skipped") for status, _ in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
