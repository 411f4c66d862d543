"""The training loop. Its unit is the optimizer step."""

import math
from contextlib import ExitStack, closing
from typing import Any

from lightning.fabric import Fabric

from args import RunArgs
from optimist import console, files, signals
from optimist.callbacks.loggers import Logbook, plot_losses
from optimist.callbacks.throughput import Throughput
from optimist.checkpoint.logs import with_nulls
from optimist.checkpoint.manager import Saver
from optimist.checkpoint.run_dir import BEST, CONFIG_FILE, RunDirectory
from optimist.config.sources import dump_config
from optimist.distributed.collectives import sync_errors
from optimist.engine.resuming import changed_arguments
from optimist.engine.rollback import roll_back
from optimist.engine.step import ABOVE_MAX_NORM, NAMED, NOT_FINITE
from optimist.engine.task import Outcome, Task
from optimist.engine.watchdog import watching
from optimist.errors import DivergedError, RunError
from optimist.train.build import assemble
from optimist.train.interrupts import StopRequest
from optimist.train.validation import validate

Metrics = dict[str, Any]
SKIPS_AT_THE_END = 3  # a run that ends in this many has diverged, even if there was no time for more


class Loop:
    def __init__(self, fabric: Fabric, args: RunArgs, folder: RunDirectory, task: Task) -> None:
        self.fabric, self.args, self.folder, self.task = fabric, args, folder, task
        self.stepper, choices = assemble(fabric, args, folder, task)
        self.saver = Saver(folder, task, self.stepper, choices)
        self.progress = self.stepper.progress
        self.speedometer = Throughput(fabric, task.flops_per_token)
        self.logbook: Logbook | None = None
        self.validation: dict[str, float] = {}

    def run(self, started: float | None = None) -> Outcome:
        """`started` is when `max_time` began to count, by `time.monotonic`."""
        train, passes = self.args.train, self.stepper.passes
        with ExitStack() as stack:
            stop = StopRequest(self.fabric, train.max_time, started)
            stack.enter_context(signals.handling(signals.STOP_SIGNALS, stop.on_signal))
            stack.enter_context(
                watching(train.stall_timeout, lambda: (self.progress.step, passes.count), lambda: self._record("stall"))
            )
            stack.enter_context(closing(self.saver))
            self._open_folder(stack)
            try:
                self._catch_up()
                stopped_by = self._train(stop)
            except RunError:
                self.saver.wait()
                raise
            self.saver.wait()
            if stopped_by:
                self._record("stop", reason=stopped_by)
            elif not math.isfinite(self.validation.get("val_loss", 0)):
                raise DivergedError("the last validation loss is not finite. Try a lower optim.learning_rate.")
        return Outcome(self.folder.path, self.progress.step, self.validation, self.progress.best, stopped_by)

    def _train(self, stop: StopRequest) -> str | None:
        stopped_by, guard = None, self.stepper.guard
        with console.ProgressBar("step", self.stepper.plan.total_steps, self.progress.step) as bar:
            while not self._is_finished() and not stopped_by:
                metrics = self._step()
                if guard and guard.wants_rollback:
                    self._roll_back(metrics)
                    continue
                stopped_by = None if self._is_finished() else stop.reason()
                is_due = self._is_due(self.args.train.save_interval)
                is_due = guard.takes_checkpoint(self.progress.step, is_due) if guard else is_due
                # Saving comes first, so that a failure in validation loses nothing.
                if stopped_by or is_due or self._is_finished():
                    self._save(metrics)
                self._validate_and_log(metrics)
                self.saver.poll()
                bar.show(self.progress.step, self._summary(metrics))
        return None if self._is_finished() else stopped_by

    def _is_finished(self) -> bool:
        return self.progress.step >= self.stepper.plan.total_steps or self._is_out_of_patience()

    def _is_out_of_patience(self) -> bool:
        best = self.progress.best
        return best is not None and best.validations_since >= (self.args.eval.patience or math.inf)

    def _is_due(self, interval: int | None, within: int = 1) -> bool:
        return interval is not None and self.progress.step % interval < within

    def _step(self) -> Metrics:
        progress, passes = self.progress, self.stepper.passes
        tokens, grad_evals, micro_batch_size = progress.tokens, progress.grad_evals, passes.micro_batch_size
        self.speedometer.start()
        metrics = self.stepper.step()
        metrics |= self.speedometer.stop(
            progress.tokens - tokens, (progress.grad_evals - grad_evals) / metrics["batch_size"]
        )
        if passes.micro_batch_size != micro_batch_size:
            self._record("out_of_memory", micro_batch_size=passes.micro_batch_size)
            console.warn(f"out of memory at step {progress.step}, so the micro-batch is now {passes.micro_batch_size}.")
        if reason := metrics.get("skipped"):
            self._record("skip", reason=reason, **({} if reason == NAMED else _evidence(metrics)))
            self._check_not_diverged(reason, metrics)
        return with_nulls(metrics)

    def _check_not_diverged(self, reason: str, metrics: Metrics) -> None:
        progress, tolerated, guard = self.progress, self.args.train.max_skipped_steps, self.stepper.guard
        if self._is_finished():
            tolerated = min(tolerated, progress.step, SKIPS_AT_THE_END if reason == NOT_FINITE else tolerated)
        if progress.skipped_in_a_row >= tolerated and not (guard and guard.wants_rollback):
            self._log(metrics)
            steps = f"{console.plural(progress.skipped_in_a_row, 'step')} in a row, up to step {progress.step}"
            if reason == ABOVE_MAX_NORM:
                raise DivergedError(f"the gradient was above optim.max_norm in {steps}. Raise it, or clip instead.")
            raise DivergedError(f"the loss or its gradient was not finite in {steps}. Try a lower optim.learning_rate.")

    def _roll_back(self, metrics: Metrics) -> None:
        self._log(metrics)
        self.saver.wait()
        checkpoint = roll_back(self.stepper, self.task, self.folder)
        self.saver.newest, self.saver.saved_step = checkpoint, checkpoint.step
        with sync_errors(self.fabric):
            if self.logbook:
                self.logbook.rewind(checkpoint.step)

    def _validate_and_log(self, metrics: Metrics) -> None:
        args, stepper = self.args, self.stepper
        is_due = self._is_due(args.eval.interval, within=args.train.round_steps or 1) and stepper.ends_a_round()
        if self.progress.step == 0 or is_due or (self._is_finished() and args.eval.final_validation):
            self.validation = validate(
                stepper.passes, self.task.validation, self.task.multiple_choice_sets, args.validation_samples()
            )
            self._log(metrics | self.validation)
            self._judge(metrics)
        else:
            self._log(metrics)

    def _log(self, metrics: Metrics) -> None:
        notable = self._is_finished() or "val_loss" in metrics or "skipped" in metrics
        is_due = self._is_due(self.args.train.log_interval) or self._is_due(self.args.log.diagnostics_interval)
        with sync_errors(self.fabric):
            if self.logbook and (notable or is_due) and (self.progress.step or self.validation):
                self.logbook.write(metrics)

    def _judge(self, metrics: Metrics) -> None:
        """Keeps the best checkpoint, and ends the run when there has been none for long."""
        best = self.progress.best
        if best is None or not self.validation:
            return
        if best.judge(self.progress.step, self.validation[best.metric]):
            self._save(metrics, BEST)
        elif self._is_out_of_patience():
            self._record("early_stop", best_step=best.step)
            self._save(metrics)

    def _save(self, metrics: Metrics, name: str | None = None) -> None:
        with sync_errors(self.fabric):
            if self.logbook:
                self.logbook.sync()
        if name or self.saver.saved_step != self.progress.step:
            self.saver.save(metrics, name)
        if not name and self._is_finished():
            self.saver.finish()

    def _open_folder(self, stack: ExitStack) -> None:
        folder = self.folder
        with sync_errors(self.fabric):
            if not folder.is_mine:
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
            files.write_atomically(folder.path / CONFIG_FILE, dump_config(self.args))
            if self.fabric.is_global_zero:
                stack.callback(plot_losses, folder.path)
                self.logbook = stack.enter_context(closing(Logbook(folder.path, self.args, self.saver.saved_step)))

    def _catch_up(self) -> None:
        """Does what is due before the next step. A killed run may have saved a step and not yet logged or judged it."""
        if self.folder.checkpoint is None:
            if self.args.eval.initial_validation:
                console.say("Validating before the first step")
                counts = dict.fromkeys(("step", "samples", "tokens", "grad_evals"), 0)
                self._validate_and_log(
                    counts | dict.fromkeys(("batch_size", "lr", "loss", "grad_norm", "tokens_per_s"))
                )
            return
        metrics = self.folder.checkpoint.manifest["metrics"]
        last: Any = self.fabric.broadcast(self.logbook.last if self.logbook else None)
        was_logged = last is not None and last["step"] == self.progress.step
        if was_logged:
            self.validation = {k: math.nan if v is None else v for k, v in last.items() if k.startswith("val_")}
            if self.progress.best and self.progress.best.metric in self.validation and not self._is_out_of_patience():
                self._judge(metrics)
        if self._is_finished():
            console.say(f"The run has no steps left: it is at step {self.progress.step:,}.")
            self._save(metrics)
        if not was_logged and (not self.folder.is_branch or self._is_finished()):
            self._validate_and_log(metrics)

    def _record(self, event: str, **details: Any) -> None:
        if self.folder.is_mine:
            self.folder.record_event(event, self.progress.step, **details)

    def _summary(self, metrics: Metrics) -> str:
        parts = [f"skipped ({metrics['skipped']})" if "skipped" in metrics else f"loss {metrics['loss']:.3f}"]
        if "val_loss" in self.validation:
            parts.append(f"validation {self.validation['val_loss']:.3f}")
        if "val_accuracy" in self.validation:
            parts.append(f"accuracy {self.validation['val_accuracy']:.1%}")
        return ", ".join([*parts, f"{metrics['tokens_per_s']:,.0f} tokens/s"])


def _evidence(metrics: Metrics) -> Metrics:
    """A rollback drops the step's metrics, so its event keeps these."""
    return with_nulls({name: metrics[name] for name in ("loss", "grad_norm")})
