"""Trains, resumes and exports a tiny model of every causal type in transformers, and compares with transformers alone.

A type is right if every stage matches, or is an optional one that Optimist refuses. It is wrong if Optimist reports
success and the result differs, and has failed on any other error. The exit status is 1 if a type is wrong or has
failed, or if fewer than 90% of the decoder-only text families are right. The other types are checked but not counted.
"""

import argparse
import contextlib
import dataclasses
import functools
import io
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import tiny_models
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import optimist
from optimist.cli.main import main as run_optimist

RESULTS = Path(__file__).with_name("model_results") / f"{transformers.__version__}.json"
ROWS = [  # the second is shorter than the sliding windows, and the others are longer
    {"prompt": "Which gas do leaves take in? ", "completion": "Carbon dioxide, by day."},
    {"prompt": "2+5=", "completion": "7"},
    {"prompt": "Owls ", "completion": "hunt quietly at dusk, from a perch."},
    {"prompt": "Name a metal: ", "completion": "zinc"},
]
STEPS, SGD_RATE, NEW_TOKENS = 3, 0.003, 16
TOLERANCE = 2e-4  # in fp32, relative to the value or to 1
QUICK = {"precision": "32-true", "accelerator": "cpu", "compile": False, "logger_name": "none"}
QUICK |= {"eval.max_new_tokens": 0, "train.global_batch_size": len(ROWS), "train.max_steps": STEPS}
QUICK |= {"train.lr_warmup_steps": 0, "optim.schedule": "constant"}
ADAPTER = {"lora.r": 4, "lora.mlp": True, "optim.learning_rate": 0.005}
NEEDS = {"export": "training", "generate": "training", "plan": "export", "peft": "lora"}  # stages that must have passed


class Mismatch(Exception):
    """Optimist reported success, and its result is not transformers'."""


@dataclasses.dataclass
class Result:
    model_type: str
    verdict: str  # right, refused, wrong, failed, or not built
    backend: str | None = None
    batches: str | None = None  # packed or padded
    refused: dict[str, str] = dataclasses.field(default_factory=dict)  # the reasons by stage, like the next two
    wrong: dict[str, str] = dataclasses.field(default_factory=dict)
    failed: dict[str, str] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        title = f"{self.model_type:<26}{self.verdict:<10}{self.backend or '':<14}{self.batches or '':<8}"
        lines = [(title + ("left out" if self.model_type in tiny_models.LEFT_OUT else "")).rstrip()]
        for kind in ("refused", "wrong", "failed"):
            lines += [f"    {stage} {kind}: {reason}" for stage, reason in getattr(self, kind).items()]
        return "\n".join(lines)


def expect(holds: bool, message: str) -> None:
    if not holds:
        raise Mismatch(message)


def expect_close(what: str, ours: Any, theirs: Any, tolerance: float = TOLERANCE) -> None:
    expect(ours is not None, f"{what} is missing or not finite")
    ours, theirs = torch.as_tensor(ours), torch.as_tensor(theirs)
    expect(ours.shape == theirs.shape, f"{what}: the shape is {list(ours.shape)}, for {list(theirs.shape)}")
    gap, size = (ours - theirs).abs().max().item(), theirs.abs().max().item()
    expect(gap <= tolerance * max(size, 1), f"{what}: off by {gap:.1e} in {size:.3g}")


def command(*words: Any, options: dict[str, Any] | None = None) -> str:
    """Runs `optimist WORDS --OPTION VALUE ...`, and returns its output. An exit status of 2 raises a UsageError."""
    for name, value in (options or {}).items():
        words += (f"--{name}", value if isinstance(value, str | Path) else json.dumps(value))
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = run_optimist([str(word) for word in words])
    message = ("\n" + err.getvalue()).rpartition("\nerror: ")[2]
    if status:
        raise optimist.UsageError(message) if status == 2 else RuntimeError(f"{words[0]} exited {status}: {message}")
    return out.getvalue()


def logged(run: Path, name: str) -> list[Any]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line.get(name) for line in lines if line["step"]]


class RecordLosses(optimist.CrossEntropy):
    """Keeps each example's losses, by its tokens, as the training step's own forward pass gives them."""

    def __init__(self) -> None:
        self.losses: dict[tuple[int, ...], Tensor] = {}

    def loss(self, hidden: Tensor, head: optimist.Head, batch: optimist.Batch, grad_scale: float = 1.0) -> Any:
        rows = [(row, slice(None)) for row in range(len(batch.inputs))]
        logits, self.losses = head(hidden).detach(), {}  # only the last micro-batch counts: it must hold them all
        for at in rows if batch.sequences is None else [(0, columns) for columns in batch.sequences]:
            targets = torch.tensor(batch.targets[at])
            kept = targets != optimist.IGNORE_INDEX
            self.losses[tuple(targets[kept].tolist())] = F.cross_entropy(logits[at], targets, reduction="none")[kept]
        return super().loss(hidden, head, batch, grad_scale)


class StopEarly(optimist.Callback):
    def on_step_end(self, trainer: optimist.TrainerView, metrics: optimist.Metrics) -> None:
        trainer.request_stop("the check")


class Stages:
    """Each method whose name is in `ALL` is a stage. It returns if Optimist agrees with transformers."""

    REQUIRED = ("loss", "training", "resuming", "export")
    ALL = ("loss", "training", "checkpointing", "resuming", "export", "generate")
    ALL += ("lora", "peft", "qlora", "pretraining", "plan")

    def __init__(self, folder: Path, backend: str, result: Result) -> None:
        self.folder, self.base, self.data, self.result = folder, folder / "model", folder / "rows.jsonl", result
        self.data.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
        self.options = QUICK | ({} if backend == "auto" else {"model_backend": backend})
        self.finetuning = self.options | {"checkpoint_dir": self.base, "data.path": self.data}
        self.finetuning |= {
            "data.val_path": shutil.copy(self.data, folder / "copy.jsonl"),
            "train.micro_batch_size": len(ROWS) - 1,
        }
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(self.base / "tokenizer.json"))
        self.eos_id = self.tokenizer.convert_tokens_to_ids(tiny_models.SPECIAL_TOKENS["eos_token"])
        encode = self.tokenizer.encode
        self.examples = [(encode(row["prompt"]), [*encode(row["completion"]), self.eos_id]) for row in ROWS]

    def loss(self) -> None:
        recorder, run = RecordLosses(), self.folder / "loss"
        options = {"out_dir": run, "train.max_steps": 1, "train.micro_batch_size": len(ROWS)}
        with contextlib.redirect_stdout(io.StringIO()) as out:
            optimist.finetune(optimist.load_config("finetune", overrides=self.finetuning | options), objective=recorder)
        for line in out.getvalue().splitlines():
            if line.startswith("Backend"):
                self.result.backend = line.split()[1].strip(",:.")
                self.result.batches = "padded" if "padded" in line else "packed"
        for prompt, reply in self.examples:
            alone, _ = tiny_models.token_losses(self.reference, prompt, reply)
            expect_close(f"losses of a {len(prompt + reply)}-token example", recorder.losses.get(tuple(reply)), alone)
        self._expect_steps(run, 1)

    def training(self) -> None:
        options = {"optim.name": "sgd", "optim.learning_rate": SGD_RATE, "optim.weight_decay": 0.0}
        self._expect_steps(self._finetune("training", options | {"optim.max_norm": None}), STEPS)

    def checkpointing(self) -> None:
        options = {"train.activation_checkpointing": True, "train.max_steps": 1}
        self._expect_steps(self._finetune("checkpointing", options), 1)

    def resuming(self) -> None:
        options = {"optim.name": "omuon", "optim.learning_rate": 0.003}
        options["train.activation_checkpointing"] = "checkpointing" not in self.result.refused
        whole, parts = self._finetune("whole", options), self.folder / "parts"
        args = optimist.load_config("finetune", overrides=self.finetuning | options | {"out_dir": parts})
        expect(optimist.finetune(args, callbacks=[StopEarly()]).step == 1, "the run did not stop after one step")
        command("finetune", "--out_dir", parts, "--resume", "true")
        expect(None not in logged(whole, "grad_norm"), "omuon gives a gradient that is not finite")
        expect(logged(parts, "loss") == logged(whole, "loss"), "the resumed run logs other losses")
        ours, theirs = (torch.load(run / "final" / "lit_model.pth", weights_only=True) for run in (parts, whole))
        differing = [name for name in theirs if name not in ours or not torch.equal(ours[name], theirs[name])]
        expect(not differing, f"the resumed run ends with other weights: {differing[:2]}")

    def export(self) -> None:
        exported = self._export("training")
        expect_close("logits after SGD", self._logits(exported), self._logits(self.trained_reference[0]))

    def generate(self) -> None:
        trained = (self.folder / "training", self.trained_reference[0])
        for (source, model), prompt in (((self.base, self.reference), "A"), (trained, ROWS[0]["prompt"])):
            ids = self.tokenizer.encode(prompt)
            for _ in range(NEW_TOKENS):
                token = int(tiny_models.forward(model, ids).logits[0, -1, : len(self.tokenizer)].argmax())
                if token == self.eos_id:
                    break
                ids.append(token)
            theirs = self.tokenizer.backend_tokenizer.decode(ids)
            settings: Any = {"prompt_style": "plain", "temperature": 0, "max_new_tokens": NEW_TOKENS}
            ours = optimist.load(source).generate(prompt, **settings)
            expect(ours == theirs, f"generated {ours!a}, for {theirs!a}")

    def lora(self) -> None:
        self._train_adapter("lora", {}, TOLERANCE)

    def peft(self) -> None:
        command("export", self.folder / "lora", self.folder / "adapter", "--format", "peft")
        adapted = peft.PeftModel.from_pretrained(tiny_models.load(self.base)[0], self.folder / "adapter").eval()
        merged, _ = tiny_models.load(self.folder / "lora-export")
        expect_close("peft's logits", self._logits(adapted), self._logits(merged))

    def qlora(self) -> None:
        self._train_adapter("qlora", {"quantize": "bnb.nf4"}, 0.03)  # 4-bit weights change the first loss a little

    def pretraining(self) -> None:
        source, text, run = self.folder / "config-only", self.folder / "text.txt", self.folder / "pretraining"
        source.mkdir()
        shutil.copy(self.base / "config.json", source)
        text.write_text(" ".join(row["prompt"] + row["completion"] for row in ROWS * 4))
        options = {"model_name": source, "tokenizer_dir": self.base, "data.path": text, "data.split": "1,0"}
        options |= {"train.max_seq_length": 24, "optim.learning_rate": 0.003, "out_dir": run}
        command("pretrain", options=self.options | options)
        expect(None not in logged(run, "grad_norm"), "a gradient is not finite")
        exported, (described, _) = self._export("pretraining"), tiny_models.load(self.base)
        if type(exported) is type(described):  # a text tower may be exported on its own
            described.load_state_dict(tiny_models.load(self.folder / "pretraining-export")[0].state_dict())
            expect_close("logits under the first config.json", self._logits(exported), self._logits(described))

    def plan(self) -> None:
        counted = json.loads(command("plan", "--json", options=self.finetuning))["parameters"]
        command("export", self.folder / "training", self.folder / "tower", "--text_only")
        tower, _ = tiny_models.load(self.folder / "tower")
        sizes = {self.reference.num_parameters(), tower.num_parameters()}  # they differ for a multimodal model
        expect(counted in sizes, f"counts {counted:,} parameters, for {min(sizes):,}")

    @functools.cached_property
    def reference(self) -> nn.Module:
        return tiny_models.load(self.base)[0].requires_grad_(False)

    @functools.cached_property
    def trained_reference(self) -> tuple[nn.Module, list[dict[str, float]]]:
        """The model after SGD in plain torch, one example at a time, and each step's metrics."""
        model, steps = tiny_models.load(self.base)[0].train(), []
        optimizer = torch.optim.SGD(model.parameters(), SGD_RATE)
        targets = sum(len(reply) for _, reply in self.examples)
        for _ in range(STEPS):
            metrics = {"loss": 0.0, "aux_loss": 0.0}
            for prompt, reply in self.examples:
                losses, aux_loss = tiny_models.token_losses(model, prompt, reply)
                terms = {"loss": losses.sum() / targets, "aux_loss": aux_loss * len(reply) / targets}
                (terms["loss"] + terms["aux_loss"]).backward()
                metrics = {name: metrics[name] + term.item() for name, term in terms.items()}
            metrics["grad_norm"] = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
            steps.append(metrics)
            optimizer.step()
            optimizer.zero_grad()
        return model.eval().requires_grad_(False), steps

    def _expect_steps(self, run: Path, count: int) -> None:
        for step, metrics in enumerate(self.trained_reference[1][:count]):
            for name, theirs in metrics.items():
                ours = logged(run, name)[step]
                expect_close(f"step {step + 1}'s {name}", ours if ours or name != "aux_loss" else 0.0, theirs)

    def _finetune(self, name: str, options: dict[str, Any]) -> Path:
        command("finetune", options=self.finetuning | options | {"out_dir": self.folder / name})
        return self.folder / name

    def _train_adapter(self, name: str, options: dict[str, Any], tolerance: float) -> None:
        losses = logged(self._finetune(name, ADAPTER | options), "loss")
        expect_close("the first loss", losses[0], self.trained_reference[1][0]["loss"], tolerance)
        expect(None not in losses and losses[-1] < losses[0] - 0.01, f"the adapter does not learn: {losses}")
        expect_close("the merged loss", logged(self.folder / name, "val_loss")[-1], self._loss(self._export(name)))

    def _export(self, name: str) -> nn.Module:
        """Exports that run, and returns what transformers loads, once its loss has matched `optimist evaluate`."""
        run, out_dir = self.folder / name, self.folder / f"{name}-export"
        command("export", run, out_dir)
        model, report = tiny_models.load(out_dir)
        other_towers = tiny_models.load(self.base)[1]["unexpected_keys"]
        keys = {*report["missing_keys"], *report["unexpected_keys"]} - set(other_towers)
        expect(not keys, f"the export lacks or adds {sorted(keys)[:2]}")
        evaluated = json.loads(command("evaluate", run, "--data.path", self.data, "--json"))["loss"]
        expect_close("evaluate's loss, against the export's", evaluated, self._loss(model))
        return model

    @torch.no_grad()
    def _loss(self, model: nn.Module) -> Tensor:
        return torch.cat([tiny_models.token_losses(model, *example)[0] for example in self.examples]).mean()

    @torch.no_grad()
    def _logits(self, model: nn.Module) -> Tensor:
        return torch.cat([tiny_models.forward(model, prompt + reply).logits[0] for prompt, reply in self.examples])


def check(model_type: str, folder: Path | str, backend: str = "auto", show_errors: bool = False) -> Result:
    """Builds that type's tiny model in an empty folder, and takes it through all stages, in this process."""
    folder, result, passed = Path(folder).resolve(), Result(model_type, "right"), set()
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        mock.patch.dict(os.environ, OPTIMIST_CACHE=str(folder / "cache")),
        mock.patch("optimist.callbacks.loggers.plot_losses", return_value=None),  # drawing takes longer than these runs
    ):
        try:
            tiny_models.build(model_type, folder / "model")
        except Exception as error:
            verdict = "not built" if model_type in tiny_models.LEFT_OUT else "failed"
            return Result(model_type, verdict, failed={"building": _reason(error, folder)})
        stages = Stages(folder, backend, result)
        for stage in Stages.ALL:
            is_ready = stage not in NEEDS or NEEDS[stage] in passed
            if not is_ready or ("loss" in result.refused and stage != "pretraining"):
                continue
            try:
                getattr(stages, stage)()
                passed.add(stage)
            except optimist.UsageError as error:
                result.refused[stage] = _reason(error, folder)
            except Mismatch as error:
                result.wrong[stage] = str(error)
            except (Exception, SystemExit) as error:
                result.failed[stage] = f"{type(error).__name__}: {_reason(error, folder)}"
                if show_errors:
                    traceback.print_exc(file=sys.__stderr__)
    if result.wrong or result.failed:
        result.verdict = "wrong" if result.wrong else "failed"
    elif result.refused.keys() & set(Stages.REQUIRED):
        result.verdict = "refused"
    return result


def _reason(error: BaseException, folder: Path) -> str:
    return " ".join(str(error).replace(f"{folder}{os.sep}", "").split())[:300]


def _work(pipe: Connection, model_type: str, folder: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    pipe.send(dataclasses.asdict(check(model_type, folder, options.backend, options.traceback)))


def check_in_own_process(model_type: str, options: argparse.Namespace) -> Result:
    """A crash or a hang then fails that type alone."""
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder, ours:
        process = context.Process(target=_work, args=(theirs, model_type, folder, options))
        process.start()
        theirs.close()
        try:
            if ours.poll(options.timeout):
                return Result(**ours.recv())
            return Result(model_type, "failed", failed={"process": f"no result within {options.timeout:g} s"})
        except EOFError:
            process.join()
            return Result(model_type, "failed", failed={"process": f"ended with status {process.exitcode}"})
        finally:
            process.join(5)
            process.kill()


def write(result: Result) -> None:
    """Replaces that type's line. There is one for each type, so that a diff shows which ones changed."""
    stored = json.loads(RESULTS.read_text())["types"] if RESULTS.exists() else {}
    fields = dataclasses.asdict(result) | {"left_out": tiny_models.LEFT_OUT.get(result.model_type)}
    del fields["model_type"]
    stored[result.model_type] = {key: value for key, value in fields.items() if value}
    lines = [f'  "{name}": {json.dumps(stored[name])}' for name in tiny_models.MODEL_TYPES if name in stored]
    RESULTS.write_text(f'{{"transformers": "{transformers.__version__}", "types": {{\n' + ",\n".join(lines) + "\n}}\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="by default all")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="types at once; by default one per core")
    parser.add_argument("--backend", choices=("auto", "transformers"), default="auto")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one type")
    parser.add_argument("--traceback", action="store_true", help="prints that of each failure")
    parser.add_argument("--write", action="store_true", help=f"stores each result in {RESULTS.name}")
    options = parser.parse_args()
    if unknown := set(options.types) - set(tiny_models.MODEL_TYPES):
        parser.error(f"transformers {transformers.__version__} has no causal model of type {', '.join(unknown)}")
    if options.write and options.backend != "auto":
        parser.error("--write stores the results of the auto backend. Name no backend.")

    multiprocessing.set_forkserver_preload(["finetune", "pretrain", "peft", "bitsandbytes"])  # imported only once
    results, types = [], options.types or tiny_models.MODEL_TYPES
    with ThreadPoolExecutor(options.workers) as pool:
        for result in pool.map(functools.partial(check_in_own_process, options=options), types):
            print(result, flush=True)
            results.append(result)
            if options.write:
                write(result)
    counted = Counter(result.verdict for result in results if result.model_type not in tiny_models.LEFT_OUT)
    left_out = Counter(result.verdict for result in results if result.model_type in tiny_models.LEFT_OUT)
    share = counted["right"] / counted.total() if counted else 1.0
    for title, counts in ((f"families ({share:.1%} right)", counted), ("left out", left_out)):
        verdicts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("right", "refused", "wrong", "failed"))
        print(f"{counts.total()} {title}: {verdicts}")
    return 1 if share < 0.9 or any(result.verdict in ("wrong", "failed") for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
