"""Saves a run: its checkpoints, written from a copy while training goes on, and final/ at the end."""

import dataclasses
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor

from optimist.checkpoint.format import Checkpoint, checksums_of, save_tensors, write_checkpoint
from optimist.checkpoint.run_dir import CONFIG_FILE, FINAL, RunDirectory
from optimist.checkpoint.sharded import ShardFiles, is_sharded, write_shards
from optimist.checkpoint.state import STATE_FILE, own_state_file, split_off_shards
from optimist.config.sources import dump_config
from optimist.distributed.collectives import all_gather, patience, sum_over_ranks, sync_errors
from optimist.distributed.fsdp import Shards
from optimist.engine.step import Stepper
from optimist.engine.task import Task
from optimist.errors import DivergedError
from optimist.planning.auto import AutoSettings

Checksums = dict[str, str]


class Saver:
    """All ranks call its methods. One save is under way at a time."""

    def __init__(self, folder: RunDirectory, task: Task, stepper: Stepper, choices: AutoSettings) -> None:
        self.folder, self.task, self.stepper, self.choices = folder, task, stepper, choices
        self.parallel, self.fabric = stepper.passes.parallel, stepper.passes.parallel.fabric
        self.newest = None if folder.is_branch else folder.checkpoint
        """The newest step-* folder. Only the ranks that write keep it current."""
        self.saved_step = self.newest.step if self.newest else None
        self.kept_steps: set[int] = set()
        """The checkpoints to which a run that goes on from the newest may roll back."""
        self.writer = ThreadPoolExecutor(1, "checkpoint")
        self.group: Any = dist.new_group(None, patience(stepper.args), "gloo") if self.parallel.shards else None
        """The writers' own, so that their collectives never meet those of training."""
        self.pending: Future[Checkpoint | None] | None = None

    def save(self, metrics: dict[str, Any], name: str | None = None) -> None:
        """Returns once it has a copy. By default the checkpoint is named after its step."""
        self.wait()
        stepper, step = self.stepper, self.stepper.progress.step
        target = self.folder.path / name if name else self.folder.step_folder(step)
        self.saved_step = self.saved_step if name else step
        self.kept_steps = stepper.guard.kept_steps() if stepper.guard else set()
        with sync_errors(self.fabric):
            if not torch.stack([param.sum(dtype=torch.float32) for param in stepper.optimizer.params]).isfinite().all():
                raise DivergedError(f"the weights are not finite after step {step}. Try a lower optim.learning_rate.")

        states = {name: part.state_dict() for name, part in stepper.stateful_parts().items()}
        weights = {
            key: value for key, value in self.parallel.module.state_dict(keep_vars=True).items() if self.task.saves(key)
        }
        shard_folder = target.with_name(f".{target.name}.shards")
        write_own_shards: Callable[[], Checksums] = dict
        tensors: dict[str, Any] = {STATE_FILE: states}
        if self.parallel.shards:
            write_own_shards = self._shard_writer(self.parallel.shards, weights, states, shard_folder)
        else:
            tensors[self.task.weights_file] = weights
        manifest = self._manifest(metrics)
        tensors = self._snapshot(tensors) if self.folder.is_mine else {}
        self.pending = self.writer.submit(self._write, target, manifest, tensors, shard_folder, write_own_shards)
        if not stepper.args.train.save_in_background:
            self.wait()

    def poll(self) -> None:
        """Ends the save that is under way if every rank has done its part, so that a failure shows soon."""
        if self.pending and not sum_over_ranks(self.fabric, not self.pending.done())[0]:
            self.wait()

    def wait(self) -> None:
        """Older checkpoints go only when this one is whole on every rank."""
        pending, self.pending = self.pending, None
        if pending is None:
            return
        with sync_errors(self.fabric):
            written = pending.result()
        with sync_errors(self.fabric):
            if written and written.folder == self.folder.step_folder(written.step):
                self.newest = written
                self.folder.record_event("checkpoint", written.step)
                for old in self.folder.retire(self.stepper.args.train.keep_checkpoints, self.kept_steps):
                    self.writer.submit(shutil.rmtree, old, ignore_errors=True)

    def finish(self) -> None:
        """Makes final/ of the newest checkpoint, with the weights in one file."""

        def consolidate(staging: Path) -> None:
            if is_sharded(staging) and not (staging / self.task.weights_file).exists():
                stored = ShardFiles(staging)
                save_tensors(
                    {name: stored.weight(name) for name in stored.weight_shapes()}, staging / self.task.weights_file
                )

        self.wait()
        with sync_errors(self.fabric):
            if self.folder.is_mine and self.newest is not None:
                self.newest.copy_to(self.folder.path / FINAL, consolidate)

    def close(self) -> None:
        self.writer.shutdown()
        if self.group is not None:
            dist.destroy_process_group(self.group)
            self.group = None

    def _manifest(self, metrics: dict[str, Any]) -> dict[str, Any]:
        stepper = self.stepper
        choices = dataclasses.replace(self.choices, micro_batch_size=stepper.passes.micro_batch_size)
        return {
            "progress": dataclasses.asdict(stepper.progress),
            "identity": {**self.task.identity, "optimizer": stepper.optimizer.label, "seed": stepper.args.seed},
            "choices": dataclasses.asdict(choices),
            "metrics": dict(metrics),
        }

    def _snapshot(self, content: Any) -> Any:
        """On the CPU, and safe from the next steps. A tied weight is copied once."""
        copies: dict[int, Tensor] = {}

        def copy(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.detach().to("cpu", copy=self.stepper.args.train.save_in_background)
            return copies[id(tensor)]

        return apply_to_collection(content, Tensor, copy)

    def _write(
        self,
        target: Path,
        manifest: dict[str, Any],
        tensors: dict[str, Any],
        shard_folder: Path,
        write_own_shards: Callable[[], Checksums],
    ) -> Checkpoint | None:
        """In the writer's thread."""

        def write_others(staging: Path) -> Checksums:
            self.task.save_definition(staging)
            (staging / CONFIG_FILE).write_text(dump_config(self.stepper.args), encoding="utf-8")
            for name in known:  # by name, so that a file which this rank cannot see fails the save
                (shard_folder / name).rename(staging / name)
            return known

        try:
            known = write_own_shards()
            return write_checkpoint(target, manifest, tensors, write_others) if self.folder.is_mine else None
        finally:
            if self.folder.is_mine:
                shutil.rmtree(shard_folder, ignore_errors=True)

    def _shard_writer(
        self, shards: Shards, weights: dict[str, Tensor], states: dict[str, Any], folder: Path
    ) -> Callable[[], Checksums]:
        """Takes what is sharded out of `states`. The result writes it, and returns all ranks' checksums."""
        own_state = self._snapshot(states.pop("optimizer")) if self.stepper.optimizer.is_tied_to_its_layout else None
        sharded, rest = split_off_shards(shards, weights, states)
        states.update(rest)
        sharded = self._snapshot(sharded)

        def checksums() -> Checksums:
            with sync_errors(self.fabric, self.group):
                paths = write_shards(folder, sharded, self.group)
                if own_state is not None:
                    paths.append(folder / own_state_file(self.fabric.global_rank))
                    save_tensors(own_state, paths[-1])
                own = checksums_of(paths)
            everyone = all_gather(self.fabric, own, self.group)
            return {name: checksum for each in everyone for name, checksum in each.items()}

        return checksums
