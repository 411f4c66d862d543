"""The training loop. Its unit is the optimizer step."""

import math
from contextlib import ExitStack, closing
from typing import Any

from lightning.fabric import Fabric

from args import PretrainArgs
from optimist import console, files
from optimist.config_text import dump_config
from optimist.data.stream import Stream
from optimist.engine.assembly import assemble
from optimist.engine.errors import DivergedError
from optimist.engine.folder import CONFIG_FILE, RunFolder
from optimist.engine.launch import together
from optimist.engine.logbook import Logbook
from optimist.engine.plot import plot_losses
from optimist.engine.records import with_nulls
from optimist.engine.resuming import changed_arguments
from optimist.engine.saving import Saver
from optimist.engine.speed import Speedometer
from optimist.engine.stopping import StopRequest
from optimist.engine.task import Outcome, Task

Metrics = dict[str, Any]
SKIPS_AT_THE_END = 3  # a run that ends in this many has diverged, even if there was no time for more


class Loop:
    def __init__(self, fabric: Fabric, args: PretrainArgs, folder: RunFolder, task: Task) -> None:
        self.fabric, self.args, self.folder, self.task = fabric, args, folder, task
        self.stepper, choices = assemble(fabric, args, folder, task)
        self.saver = Saver(folder, task, self.stepper, choices, None if folder.is_branch else folder.checkpoint)
        self.progress, self.total_steps = self.stepper.progress, self.stepper.plan.total_steps
        self.speedometer = Speedometer(fabric, task.flops_per_token)
        self.logbook: Logbook | None = None
        self.val_loss: float | None = None

    def run(self, started: float | None = None) -> Outcome:
        """`started` is when `max_time` began to count, by `time.monotonic`."""
        with ExitStack() as stack:
            stop = stack.enter_context(StopRequest(self.fabric, self.args.train.max_time, started))
            self._open_folder(stack)
            self._catch_up()
            bar = stack.enter_context(console.ProgressBar("step", self.total_steps, self.progress.step))
            stopped_by = None
            while not self._is_finished() and not stopped_by:
                metrics = self._step()
                stopped_by = None if self._is_finished() else stop.reason()
                # Saving comes first, so that a failure in validation loses nothing.
                if stopped_by or self._is_finished() or self._is_due(self.args.train.save_interval):
                    self._save(metrics)
                self._validate_and_log(metrics)
                bar.show(self.progress.step, self._summary(metrics))
            if stopped_by:
                self._record("stop", reason=stopped_by)
            elif self.val_loss is not None and not math.isfinite(self.val_loss):
                raise DivergedError("the last validation loss is not finite. Try a lower optim.learning_rate.")
        return Outcome(self.folder.path, self.progress.step, self.val_loss, stopped_by)

    def _is_finished(self) -> bool:
        return self.progress.step >= self.total_steps

    def _is_due(self, interval: int | None) -> bool:
        return interval is not None and self.progress.step % interval == 0

    def _step(self) -> Metrics:
        progress = self.progress
        tokens, grad_evals = progress.tokens, progress.grad_evals
        self.speedometer.start()
        metrics = self.stepper.step()
        metrics |= self.speedometer.stop(
            progress.tokens - tokens, (progress.grad_evals - grad_evals) / metrics["batch_size"]
        )
        if "skipped" in metrics:
            self._record("skip", reason=metrics["skipped"])
        tolerated = self.args.train.max_skipped_steps
        if self._is_finished():
            tolerated = min(
                tolerated, progress.step, SKIPS_AT_THE_END if "finite" in metrics.get("skipped", "") else tolerated
            )
        if progress.skipped_in_a_row >= tolerated:
            self._validate_and_log(metrics)
            steps = f"{console.plural(progress.skipped_in_a_row, 'step')} in a row, up to step {progress.step}"
            if "max_norm" in metrics["skipped"]:
                raise DivergedError(f"the gradient was above optim.max_norm in {steps}. Raise it, or clip instead.")
            raise DivergedError(f"the loss or its gradient was not finite in {steps}. Try a lower optim.learning_rate.")
        return with_nulls(metrics)

    def _validate_and_log(self, metrics: Metrics) -> None:
        eval_args, finished = self.args.eval, self._is_finished()
        if self.progress.step == 0 or self._is_due(eval_args.interval) or (finished and eval_args.final_validation):
            metrics = metrics | self._validate()
        notable = finished or "val_loss" in metrics or "skipped" in metrics
        due = self._is_due(self.args.train.log_interval) or self._is_due(self.args.log.diagnostics_interval)
        if self.logbook and (notable or due):
            self.logbook.write(metrics)

    def _validate(self) -> Metrics:
        """The token-weighted loss on a fixed choice of samples, the same for every seed and layout."""
        most = self.args.eval.max_samples or self.args.eval.max_iters * self.args.train.global_batch_size
        sums = {
            name: self.stepper.passes.loss(Stream(samples, seed=0, name="validation"), range(min(most, len(samples))))
            for name, samples in self.task.validation.items()
        }
        if not sums:
            return {}
        self.val_loss = sum(loss for loss, _ in sums.values()) / sum(targets for _, targets in sums.values())
        named = {f"val_loss/{name}": loss / targets for name, (loss, targets) in sums.items() if name}
        return {"val_loss": self.val_loss, **named}

    def _save(self, metrics: Metrics) -> None:
        with together(self.fabric):
            if self.logbook:
                self.logbook.sync()
        self.saver.save(metrics)
        if self._is_finished():
            self.saver.finish()

    def _open_folder(self, stack: ExitStack) -> None:
        folder = self.folder
        with together(self.fabric):
            if not self.fabric.is_global_zero:
                return
            if folder.checkpoint is None:
                self._record("start")
            else:
                changes = changed_arguments(folder, self.args)
                self._record(
                    "branch" if folder.is_branch else "resume", source=str(folder.checkpoint.folder), changes=changes
                )
                console.say(f"{'Resuming':<9} from {folder.checkpoint.folder}, after step {self.progress.step:,}")
                for change in changes:
                    console.say(f"{'Changed':<9} {change}")
            folder.clear_the_way()
            files.write_whole(folder.path / CONFIG_FILE, dump_config(self.args))
            resumed_step = self.saver.newest.step if self.saver.newest else None
            stack.callback(plot_losses, folder.path)
            self.logbook = stack.enter_context(closing(Logbook(folder.path, self.args, resumed_step)))

    def _catch_up(self) -> None:
        """Does what is due before the next step. A killed run may have saved a step and not yet logged it."""
        if self.folder.checkpoint is None:
            if self.args.eval.initial_validation and self.task.validation:
                counts = dict.fromkeys(("step", "samples", "tokens", "grad_evals"), 0)
                self._validate_and_log(
                    counts | dict.fromkeys(("batch_size", "lr", "loss", "grad_norm", "tokens_per_s"))
                )
            return
        metrics = self.folder.checkpoint.manifest["metrics"]
        last = self.fabric.broadcast(self.logbook.last if self.logbook else None)
        if self._is_finished():
            console.say(f"The run has no steps left: it ends at step {self.total_steps:,}.")
            self._save(metrics) if self.folder.is_branch else self.saver.finish()
        if last is not None and last["step"] == self.progress.step:
            self.val_loss = math.nan if last.get("val_loss", 0) is None else last.get("val_loss")
        elif not self.folder.is_branch or self._is_finished():
            self._validate_and_log(metrics)

    def _record(self, event: str, **details: Any) -> None:
        if self.fabric.is_global_zero:
            self.folder.record_event(event, self.progress.step, **details)

    def _summary(self, metrics: Metrics) -> str:
        loss = f"skipped ({metrics['skipped']})" if "skipped" in metrics else f"loss {metrics['loss']:.3f}"
        validation = "" if self.val_loss is None else f", validation {self.val_loss:.3f}"
        return f"{loss}{validation}, {metrics['tokens_per_s']:,.0f} tokens/s"
