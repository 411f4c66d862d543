"""Checks, times and profiles the experimental GPU options and a whole 1.1B model, with no network, within ten minutes.

    python scripts/bench_gpu.py                 # on a CUDA GPU with 80 GB
    python scripts/bench_gpu.py --device cpu    # at toy sizes, which tests this script

check_gpu.py checks the default paths. Compiling takes most of the time, so a second run gets further.
"""

import importlib.util
import statistics
import sys

import numpy as np
import torch
import torch.nn.functional as F
from check_gpu import Checks, NotApplicableError, main

import optimist
from optimist.checkpoint.logs import read_records
from optimist.config.parse import parse
from optimist.data.pretrain.windows import Windows
from optimist.kernels.loss import head_losses
from optimist.utils import console

STEPS, UNTIMED_STEPS = 14, 4
TUNED = "--kernel triton --bf16_activations"


class Profile(optimist.Callback):
    """Of the last step."""

    def on_step_start(self, trainer: optimist.TrainerView) -> None:
        if trainer.state.step == STEPS - 1:
            self.profile = torch.profiler.profile()
            self.profile.start()

    def on_step_end(self, trainer: optimist.TrainerView, metrics: dict) -> None:
        if trainer.state.step == STEPS:
            self.profile.stop()


class Benchmarks(Checks):
    def timed_run(self, name: str, flags: str, *callbacks: optimist.Callback) -> str:
        """pythia-160m has 124M parameters in its matrix multiplications."""
        run = "--model_name pythia-160m --train.global_batch_size 64 --train.micro_batch_size 16 --compile true"
        if not self.on_gpu:
            run = "--size 60K --model_config.vocab_size 512 --train.global_batch_size 2"
        run += f" --accelerator {self.device} --devices 1 --precision bf16-mixed --train.max_steps {STEPS}"
        length = 1024 if self.on_gpu else 16
        words = [*f"{run} --train.max_seq_length {length} --logger_name none {flags}".split()]
        tokens = np.random.default_rng(0).integers(0, 512, 64 * STEPS * length + 1)
        torch.compiler.reset()
        with console.muted():
            args = parse([*words, "--out_dir", str(self.folder / name)])
            optimist.pretrain(args, dataset=Windows(tokens, length), callbacks=callbacks)
        rows = list(read_records(self.folder / name / "metrics.jsonl"))[UNTIMED_STEPS:-1]
        speed, mfu = (statistics.median(row.get(key) or 0 for row in rows) for key in ("tokens_per_s", "mfu"))
        return f"{speed:,.0f} tokens/s, {mfu:.1%} MFU, last loss {rows[-1]['loss']:.4f}"

    def needs_a_gpu(self) -> None:
        if not self.on_gpu:
            raise NotApplicableError("it needs a GPU")

    def check_triton_loss(self) -> str:
        self.needs_a_gpu()
        head, hidden = torch.nn.Linear(768, 50304).cuda(), torch.randn(4096, 768, device="cuda", requires_grad=True)
        targets = torch.randint(50304, (4096,), device="cuda")
        targets[::7] = -100
        inputs, worst = [hidden, head.weight, head.bias], {}
        loss = F.cross_entropy(head(hidden), targets, reduction="sum")
        expected = (loss, *torch.autograd.grad(loss, inputs))
        for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 2e-2)):
            with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                loss, _ = head_losses(hidden, head, targets, kernel="triton")
            pairs = zip((loss, *torch.autograd.grad(loss, inputs)), expected, strict=True)
            worst[dtype] = max(((found - wanted).norm() / wanted.norm()).item() for found, wanted in pairs)
            assert worst[dtype] < tolerance, worst
        return f"relative errors {worst}"

    def check_losses_beside_the_cpu(self) -> str:
        osoap = "--optim.name osoap"
        gaps = {osoap: self.gap_to_the_cpu(self.train("osoap", f"--precision 32-true {osoap}"), 0.01, osoap)}
        for option in ("--bf16_activations", *(["--fp8"] if importlib.util.find_spec("torchao") else [])):
            gaps[option] = self.gap_to_the_cpu(self.train(option, f"--precision bf16-mixed {option}"), 0.1)
        return f"largest gaps to fp32 on the CPU: {gaps}"

    def check_124m_by_default(self) -> str:
        return self.timed_run("default", "")

    def check_124m_tuned_and_profiled(self) -> str:
        speed = self.timed_run("tuned", TUNED if self.on_gpu else "--bf16_activations", profile := Profile())
        events = profile.profile.key_averages()
        waits = sum(event.count for event in events if "Synchronize" in event.key)
        table = events.table(sort_by=f"self_{'device' if self.on_gpu else 'cpu'}_time_total", row_limit=20)
        return f"{speed}, {waits} waits for the device in a step\n{table}"

    def check_1b_beside_litgpt(self) -> str:
        self.needs_a_gpu()
        flags = "--model tiny-llama-1.1b --precision bf16-mixed --compile true --optimizer auto --length 2048"
        flags += " --global-batch 64 --micro-batch 4 --steps 1 --turns 3"
        return self.script(
            "scripts/benchmarks/training.py", *flags.split(), "--also={kernel: triton, bf16_activations: true}"
        )

    def check_124m_with_osoap(self) -> str:
        self.needs_a_gpu()
        return self.timed_run("osoap-124m", f"{TUNED} --optim.name osoap")

    def check_124m_in_fp8(self) -> str:
        if not importlib.util.find_spec("torchao"):
            raise NotApplicableError("it needs torchao")
        return self.timed_run("fp8", f"{TUNED if self.on_gpu else ''} --fp8")


if __name__ == "__main__":
    sys.exit(main(Benchmarks, __doc__))
