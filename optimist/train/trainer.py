"""The training loop. Its unit is the optimizer step."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from optim import ContractError
from optimist.callbacks.base import Callback
from optimist.callbacks.divergence import DivergenceWatch
from optimist.callbacks.mirroring import Mirroring
from optimist.causal_lm import CausalLM
from optimist.checkpoint.logs import MetricsFile, to_json_values
from optimist.checkpoint.manager import CheckpointManager
from optimist.checkpoint.provenance import code_hashes
from optimist.checkpoint.records import settings_to_dict, state_to_dict
from optimist.checkpoint.resume import check_identity, has_other_validation
from optimist.checkpoint.run_dir import check_checkpoint_name
from optimist.data.training_data import TrainingData
from optimist.distributed.collectives import all_gather, sync_errors
from optimist.distributed.strategy import BatchFn
from optimist.distributed.watchdog import watch_for_stalls
from optimist.errors import DivergedError, ObjectiveError, RankError, RunError
from optimist.interfaces import Metrics, Objective, Outcome, Stateful
from optimist.objectives.cross_entropy import CrossEntropy, summed_loss
from optimist.planning.data_history import DataHistory
from optimist.planning.probe import longest_examples, probe_micro_batch
from optimist.storage.layout import FINAL
from optimist.train import build, checks, launch_record, resumed_data, summary
from optimist.train.counting import BatchCounter
from optimist.train.loss_scale import LossScaler
from optimist.train.requests import Agreed, Requests, Rollback, Save, Stop
from optimist.train.rollback import roll_back
from optimist.train.run import Run
from optimist.train.skipping import (
    LISTED,
    check_not_diverged,
    count_skip,
    may_veto,
)
from optimist.train.starting_state import cooldown_at_new_length, starting_state
from optimist.train.step import COUNTS, Stepper
from optimist.train.validation import select_metric, validate, validation_fingerprint, validation_sizes
from optimist.utils import console, signals


class Trainer(Stepper):
    """Trains a model on data within a started run. Callbacks know it as a `TrainerView`.

    Args:
        run: From `start_run`.
        model: With its weights, or on the meta device.
        data: The training and validation samples.
        objective: What to minimize. By default the cross-entropy.
        callbacks: They run after the built-in ones.
        identity: Anything else that a resumed run must share with its checkpoint, as plain JSON.
    """

    def __init__(
        self,
        run: Run,
        model: CausalLM,
        data: TrainingData,
        objective: Objective | None = None,
        callbacks: Sequence[Callback] = (),
        identity: dict[str, Any] | None = None,
    ) -> None:
        self._starting = run.starting
        with run.starting():
            self._build(run, model, data, objective, callbacks, identity)

    def _build(
        self,
        run: Run,
        model: CausalLM,
        data: TrainingData,
        objective: Objective | None,
        callbacks: Sequence[Callback],
        identity: dict[str, Any] | None,
    ) -> None:
        run = build.resolve_options(run, model, data)
        args, self._derived = run.args, run.derived
        self.args = args
        self.run_dir, self.fabric = run.directory, run.fabric
        self.model, self.data, self.objective = model, data, objective or CrossEntropy()

        with sync_errors(self.fabric):
            checks.check_objective(self.objective, model)
        self.validation_sizes = validation_sizes(run.strategy, data, self.objective)
        best_metric = select_metric(args.eval.best_metric(args.objective.main_metric()), set(self.validation_sizes))
        self._validated_on = validation_fingerprint(run.strategy, data)
        with sync_errors(self.fabric):
            callbacks = checks.validate_callbacks(callbacks)
            data.check_vocabulary(model.vocab_size)
            self.identity = build.run_identity(run, model, data, self.objective, identity or {})
            resumed = resumed_data.compare_data(self.run_dir, args, data, self.identity["corpus"])
        self._is_corrected = any(all_gather(self.fabric, resumed.is_corrected))
        self._has_other_validation = self._is_corrected or has_other_validation(self.run_dir, self._validated_on)
        with sync_errors(self.fabric):
            identity = self.identity
            if model.extension and model.extension.earlier_identity and self.run_dir.is_branch:
                identity = identity | {"model": model.extension.earlier_identity}
            self.state = starting_state(self.run_dir, args, identity, resumed, best_metric, self._has_other_validation)
        run.strategy.check_ranks_agree(self.identity)
        self.strategy = run.strategy
        if resumed.earlier_length and self.run_dir.checkpoint:
            schedule_of = partial(build.make_schedule, run.strategy, data)
            self.state.cooldown = cooldown_at_new_length(self.run_dir.checkpoint, args, self.state, schedule_of)
        self.history = resumed_data.starting_history(resumed, args, data, self.state)
        self._plan(resumed.has_new_mixture)
        self._dataset_index = self.fabric.global_rank if args.has_data_per_rank() else 0

        memory, roles = build.make_memory_model(run, model, data), model.parameter_roles()
        self.auto = build.decide_settings(run, model, memory, self.schedule, data.variable_length, self.objective)
        self._model_description = model.description()  # before sharding or quantizing changes the sizes
        self.strategy, params = build.place_model(run, model, self.auto.settings, data.variable_length)
        self.train_optimizer = build.make_optimizer(self.strategy, params, roles, self.auto.settings)
        self.optimizer, self.parameters = self.train_optimizer.inner, self.train_optimizer.params
        self.loss_scaler = LossScaler(args.loss_scale if self.strategy.compute_dtype == torch.float16 else None)
        self._code, self._code_changes = build.find_code(run)
        self._watch = DivergenceWatch(self.train_optimizer, may_roll_back=args.guard.enabled)
        prefetch = build.make_prefetch(data, lambda: self.sampler, lambda: self.schedule)
        self.callbacks = build.make_callbacks(self, self._watch, [*prefetch, *callbacks])

        self._counter = BatchCounter(self.strategy, model, self.objective)
        self._ranks_may_disagree = any(map(may_veto, callbacks))

        self.requests = Requests(self.fabric, args.train.max_time and run.started + args.train.max_time)
        self.stop: Stop | None = None
        self.metrics_file: MetricsFile | None = None
        self.validation: dict[str, float] = {}
        self._validated_step = self.state.step
        self.step_flops, self._positions = 0.0, range(0)

        any_samples = build.make_sampler(args, data, DataHistory())  # a branch may no longer have its first ones
        if self.auto.needs_probe:
            worst = partial(longest_examples, data.max_seq_length, args.objective.sequences_per_sample())
            run_pass = partial(self._forward_backward, worst if data.variable_length else any_samples.batch)
            is_timed = not (args.deterministic or data.variable_length)  # real examples are shorter
            size = probe_micro_batch(self.strategy, memory, self.auto.settings.shard_size, run_pass, is_timed)
            self.strategy.micro_batch_size = size
        if self.strategy.needs_warmup_pass:
            self._accumulate_gradients(range(self.fabric.world_size), any_samples)
            self.optimizer.zero_grad()

    def _plan(self, has_new_mixture: bool = False) -> None:
        """The schedule and the order of the samples, from `state` on."""
        self.schedule = build.make_schedule(self.strategy, self.data, self.state)
        if self.history.keys:
            self.history = self.history.planned(self.args, self.schedule, self.state, has_new_mixture)
        self.sampler = build.make_sampler(self.args, self.data, self.history)

    def fit(self) -> Outcome:
        """Trains to the end, or until a signal, `train.max_time` or a callback stops the run."""
        with ExitStack() as stack:
            with self._starting():
                self._start(stack)
            stack.enter_context(
                watch_for_stalls(
                    self.args.train.stall_timeout,
                    progress=lambda: (self.state.step, self.strategy.forward_passes),
                    record=lambda: self.record_event("stall"),
                )
            )
            metrics: Metrics = {}
            try:
                self._catch_up()
                with console.ProgressBar("step", self.total_steps, self.state.step) as bar:
                    while not (self._is_finished or self.stop):
                        metrics = self._run_step()
                        # Saving comes first, so that a failure in validation loses nothing.
                        if self._serve_requests(metrics, is_validated=False):
                            self._validate_and_log(metrics)
                            bar.show(
                                self.state.step, summary.progress_line(metrics, self.validation, self._validated_step)
                            )
            except ContractError as error:
                raise RankError(f"{error}. `optimist check-optimizer` makes all such checks.") from error
            except RunError as error:
                if isinstance(error, ObjectiveError) and metrics and self.checkpoints.saved_step != self.state.step:
                    self._save(metrics, is_validated=False)
                self.checkpoints.wait()
                if isinstance(error, DivergedError):
                    self._watch.explain(error)
                raise
            self.checkpoints.wait()
            self.train_optimizer.finish()
            return self._end()

    @property
    def total_steps(self) -> int:
        return self.schedule.total_steps

    @property
    def _is_finished(self) -> bool:
        return self.state.step >= self.total_steps or (self.stop is not None and self.stop.finished)

    @property
    def _is_in_sync(self) -> bool:
        """Whether all ranks hold the same weights."""
        return self.state.step % self.strategy.sync_interval == 0 or self.state.step >= self.total_steps

    def _is_due(self, interval: int | None, within: int = 1) -> bool:
        return interval is not None and self.state.step % interval < within

    def _start(self, stack: ExitStack) -> None:
        """Loads the checkpoint's state. Only once that has worked does it change anything in the run directory."""
        args, run_dir, checkpoint = self.args, self.run_dir, self.run_dir.checkpoint
        parts: dict[str, Stateful] = {"optimizer": self.train_optimizer, "loss_scale": self.loss_scaler}
        parts |= {self.objective.state_key: self.objective, self.strategy.state_key: self.strategy}
        parts |= build.by_state_key(self.callbacks)
        per_rank = self.train_optimizer.state_is_per_rank
        self.checkpoints = CheckpointManager(run_dir, self.strategy, parts, per_rank, self._save_files, self._on_saved)
        stack.enter_context(closing(self.checkpoints))
        with sync_errors(self.fabric):
            if checkpoint and not run_dir.is_branch:
                check_identity(run_dir, {"seed": args.seed})
            if checkpoint and not args.fresh_optimizer:
                check_identity(run_dir, {"optimizer": self.train_optimizer.label})
                self.checkpoints.load_states(checkpoint)
        self.strategy.check_start(self.state.step, self.total_steps)
        summary.print_start(
            self.strategy,
            self.auto,
            self.schedule,
            self.data,
            self.train_optimizer,
            self._model_description,
            self._derived,
            self.history,
            self.state,
        )

        with sync_errors(self.fabric):
            if run_dir.is_writer and (mirror := launch_record.claim_places(run_dir, args, self.model.base_folders)):
                self.callbacks.append(Mirroring(mirror, run_dir.owner, self._kept_steps))
            launch_record.record_start(run_dir, args, self.state, self.schedule, self._code, self._code_changes)
            if self._is_corrected:
                launch_record.record_corrected_reading(run_dir, self.state)
            if self._has_other_validation:
                launch_record.record_other_validation(run_dir, self.state, self._validated_on)
            if self.fabric.is_global_zero:
                self.metrics_file = stack.enter_context(closing(MetricsFile(run_dir.path, self.checkpoints.saved_step)))
        # An objective may work for long here, as DPO does. Until it is done, a signal has nothing to save.
        handlers = stack.enter_context(ExitStack())
        with sync_errors(self.fabric):
            self.objective.setup(self, self.data)
            for callback in self.callbacks:
                stack.callback(callback.close)
                callback.on_train_start(self)
            self.checkpoints.collect_states()  # a state that cannot be saved should not wait for the first checkpoint
        stack.callback(self.checkpoints.finish_writing)  # callbacks write to the run directory as they close
        handlers.enter_context(signals.handle_signals(signals.STOP_SIGNALS, self.requests.on_signal))

    def _catch_up(self) -> None:
        """Does what is due before the next step. A killed run may have saved a step, and not validated or logged it."""
        checkpoint = self.run_dir.checkpoint
        if checkpoint is None:
            metrics: Metrics = dict.fromkeys(COUNTS, 0)
            metrics |= dict.fromkeys(("batch_size", "lr", "loss", "grad_norm", "tokens_per_s"))
            self._serve_requests(metrics, is_validated=False)
            if self.args.eval.initial_validation:
                console.say("Validating before the first step")
                self._validate_and_log(metrics)
            return
        metrics, is_validated = checkpoint.manifest["metrics"], checkpoint.manifest.get("validated", False)
        last: Any = self.fabric.broadcast(self.metrics_file.last if self.metrics_file else None)
        was_logged = last is not None and last["step"] == self.state.step
        if was_logged and self._has_other_validation:  # the line keeps the figures of the earlier data
            if self._is_in_sync:
                self._validate(metrics)
        elif was_logged:
            self.validation = {k: math.nan if v is None else v for k, v in last.items() if k.startswith("val_")}
            if self.validation and not is_validated:  # the callbacks' saved state has not seen it
                for callback in self.callbacks:
                    callback.on_validation_end(self, metrics | self.validation)
        self._serve_requests(metrics, is_validated=was_logged)
        if self._is_finished:
            console.say(f"The run has no steps left: it is at step {self.state.step:,}.")
        if not was_logged and (not self.run_dir.is_branch or self._is_finished):
            self._validate_and_log(metrics)

    def _run_step(self) -> Metrics:
        self.step_flops = 0.0
        for callback in self.callbacks:
            callback.on_step_start(self)
        metrics = self.train_step()
        if reason := metrics.get("skipped"):
            # A rollback drops the step's metrics, so its event keeps these.
            evidence = {} if reason == LISTED else {name: metrics[name] for name in ("loss", "grad_norm")}
            self.record_event("skip", reason=reason, **to_json_values(evidence))
        try:
            for callback in self.callbacks:
                callback.on_step_end(self, metrics)
            count_skip(self.state, reason)
            if reason and not self.requests.has_rollback:
                limit, is_fp16 = self.args.train.max_skipped_steps, self.loss_scaler.args is not None
                check_not_diverged(self.state, reason, limit, self._is_finished, is_fp16)
        except DivergedError:
            self._log(metrics, is_notable=True)
            raise
        if self._is_due(self.args.train.save_interval):
            self.request_checkpoint()
        self.requests.check_interrupts()
        return to_json_values(metrics)

    def _serve_requests(self, metrics: Metrics, is_validated: bool) -> bool:
        """Saves or rolls back as the ranks have asked, and at the end of the run. Returns False after a rollback."""
        agreed = self._agree(metrics)
        if agreed.rollback:
            if not is_validated:
                self._log(metrics)  # it stays if the rollback fails
            self._roll_back(agreed.rollback)
            return False
        self.stop = self.stop or agreed.stop
        saves_step = None in agreed.saves or self.stop or self._is_finished
        if saves_step and self.checkpoints.saved_step != self.state.step:
            self._save(metrics, is_validated)
        for name in filter(None, agreed.saves):
            self._save(metrics, is_validated, name)
        if self._is_finished and not self.checkpoints.has_final:
            self.checkpoints.save_final()
        return True

    def _agree(self, metrics: Metrics) -> Agreed:
        """A step's flags and the next one's counts travel in one sum. A lone GPU waits only if something is due."""
        is_due = self.requests.pending or self._is_finished or self._is_validation_due
        must_wait = is_due or self.fabric.world_size > 1 or self.fabric.device.type == "cpu"
        alarm = self._watch.alarm if must_wait else 0
        upcoming = self.sampler.batch, range(0) if self._is_finished or not self._positions else self._next_batch()[1]
        counts = self._counter.own_ahead(*upcoming)
        agreed, (alarms, writers, *counts) = self.requests.agree(alarm, self.checkpoints.is_writing, *counts)
        self._counter.remember(*upcoming, counts)
        if not writers:  # so that a failure shows soon
            self.checkpoints.wait()
        try:
            if must_wait:
                self._watch.judge_update(self, bool(alarms), has_rollback=agreed.rollback is not None)
        except DivergedError:
            self._log(metrics, is_notable=True)
            raise
        return agreed

    @property
    def _is_validation_due(self) -> bool:
        return self._is_in_sync and self._is_due(self.args.eval.interval, within=self.strategy.sync_interval)

    def _validate_and_log(self, metrics: Metrics) -> None:
        if not (
            self.state.step == 0 or self._is_validation_due or (self._is_finished and self.args.eval.final_validation)
        ):
            return self._log(metrics)
        self._log(self._validate(metrics))
        self._serve_requests(metrics, is_validated=True)

    def _validate(self, metrics: Metrics) -> Metrics:
        """Returns the step's metrics with the validation's, and with what callbacks have added."""
        # Compiled blocks would need more graphs, for no gradients and for other batch sizes.
        stance = torch.compiler.set_stance("force_eager") if self.auto.settings.compile_blocks else nullcontext()
        with self.train_optimizer.evaluation_mode(), stance:
            self.validation = validate(self.strategy, self.data, self.objective, self.args.validation_samples())
            self._validated_step = self.state.step
            logged = metrics | self.validation
            for callback in self.callbacks if self.validation else ():
                callback.on_validation_end(self, logged)
        self.validation = {name: float(value) for name, value in logged.items() if name.startswith("val_")}
        return logged

    def _log(self, metrics: Metrics, is_notable: bool = False) -> None:
        is_notable = (
            is_notable or self._is_finished or "val_loss" in metrics or "val_reward" in metrics or "skipped" in metrics
        )
        is_due = self._is_due(self.args.train.log_interval) or self._is_due(self.args.log.diagnostics_interval)
        if (is_notable or is_due) and (self.state.step or self.validation):
            is_followed = not (is_notable or self.stop) and self.fabric.world_size > 1  # by another step's flags
            with self.requests.deferring_errors() if is_followed else sync_errors(self.fabric):
                line = to_json_values(metrics)
                for callback in self.callbacks:
                    callback.on_log(self, line)
                if self.metrics_file:
                    self.metrics_file.write(line)

    def _save(self, metrics: Metrics, is_validated: bool, name: str | None = None) -> None:
        with sync_errors(self.fabric):
            if self.metrics_file:
                self.metrics_file.sync()
        settings = dataclasses.replace(self.auto.settings, micro_batch_size=self.strategy.micro_batch_size)
        identity = {key: value for key, value in self.identity.items() if key != "objective" or value is not None}
        manifest = {
            "progress": state_to_dict(self.state),
            "identity": identity | {"optimizer": self.train_optimizer.label, "seed": self.args.seed},
            "choices": settings_to_dict(settings),
            "metrics": dict(metrics),
            "validated": is_validated,
            "validation": self._validated_on,
            "run": self.run_dir.id,
            "launch": launch_record.where_launched(self.run_dir),
            **({"starting_weights": self.model.starting_weights} if self.model.starting_weights else {}),
            **resumed_data.manifest_keys(self.data, self.history, self.state.data_position),
            **({"code": code_hashes(self._code)} if self._code else {}),
        }
        with self.train_optimizer.evaluation_mode():
            self.checkpoints.save(manifest, self._kept_steps(), name)

    def _kept_steps(self) -> set[int]:
        return {step for callback in self.callbacks for step in callback.kept_checkpoints()}

    def _save_files(self, folder: Path) -> None:
        self.model.save_config(folder)
        if self.data.tokenizer:
            self.data.tokenizer.save(folder)
        if self.data.save_files:
            self.data.save_files(folder)

    def _on_saved(self, path: Path) -> None:
        for callback in self.callbacks:
            callback.on_checkpoint_saved(self, path)

    def _roll_back(self, request: Rollback) -> None:
        self.state = roll_back(request, self.state, self.checkpoints, self.metrics_file)
        self._plan()
        with sync_errors(self.fabric):
            for callback in self.callbacks:
                callback.on_rollback(self)

    def _end(self) -> Outcome:
        stopped_by = self.stop.reason if self.stop and not self._is_finished else None
        if stopped_by:
            self.record_event("stop", reason=stopped_by)
        elif not math.isfinite(self.validation.get("val_loss", 0)):
            raise DivergedError("the last validation loss is not finite. Try a lower optim.learning_rate.")
        checkpoint = self.run_dir.step_folder(self.state.step) if stopped_by else self.run_dir.path / FINAL
        outcome = Outcome(self.run_dir.path, self.state.step, self.validation, self.state.best, stopped_by, checkpoint)
        for callback in self.callbacks:
            callback.on_train_end(self, outcome)
        if self.requests.pending:
            console.warn("a callback's request came after the run's last checkpoint, and has no effect.")
        return outcome

    # What callbacks may call: see TrainerView

    def request_stop(self, reason: str, finished: bool = False) -> None:
        self.requests.pending.append(Stop(str(reason) or "a callback", finished))

    def request_checkpoint(self, name: str | None = None) -> None:
        if name is not None:
            check_checkpoint_name(name)
        self.requests.pending.append(Save(name))

    def request_rollback(self, step: int, reason: str, lr_factor: float = 1.0) -> None:
        self.requests.pending.append(Rollback(step, reason, lr_factor))

    def record_event(self, event: str, **details: Any) -> None:
        if self.run_dir.is_writer:
            self.run_dir.record_event(event, self.state.step, **details)

    def evaluate_batch(
        self, batch_fn: BatchFn | None = None, micro_batch_size: int | None = None
    ) -> tuple[float, float]:
        return self.strategy.evaluate_sum(
            self.sampler.batch, self._positions, batch_fn or summed_loss, micro_batch_size
        )
