"""Saves a run: its checkpoints, and final/ at the end."""

import dataclasses
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from optimist.config_text import dump_config
from optimist.engine.checkpoint import Checkpoint, checksum_of, write_checkpoint
from optimist.engine.errors import DivergedError
from optimist.engine.folder import CONFIG_FILE, FINAL, RunFolder
from optimist.engine.launch import together
from optimist.engine.shards import Shards
from optimist.engine.state import STATE_FILE, own_state_file, split_off_shards
from optimist.engine.step import Stepper
from optimist.engine.task import Task
from optimist.engine.tuning import Choices
from optimist.shard_files import ShardFiles, holds_shards, write_shards


@dataclass
class Saver:
    """All ranks call its methods."""

    folder: RunFolder
    task: Task
    stepper: Stepper
    choices: Choices
    newest: Checkpoint | None
    """The folder's newest checkpoint. Only rank 0 keeps it current."""

    def save(self, metrics: dict[str, Any]) -> None:
        stepper, parallel = self.stepper, self.stepper.passes.parallel
        fabric, step = parallel.fabric, stepper.progress.step
        target = self.folder.step_folder(step)
        with together(fabric):
            if not all(param.isfinite().all() for param in parallel.named_parameters().values()):
                raise DivergedError(f"the weights are not finite after step {step}. Try a lower optim.learning_rate.")

        states = {name: part.state_dict() for name, part in stepper.stateful_parts().items()}
        shard_folder = target.with_name(f".{target.name}.shards")
        if parallel.shards:
            shard_checksums = self._write_shards(parallel.shards, states, shard_folder)
            tensors = {STATE_FILE: states}
        else:
            shard_checksums = {}
            tensors = {STATE_FILE: states, self.task.weights_file: parallel.module.state_dict()}

        def write_others(staging: Path) -> dict[str, str]:
            self.task.save_definition(staging)
            (staging / CONFIG_FILE).write_text(dump_config(stepper.args), encoding="utf-8")
            for name in shard_checksums:  # by name, so that a file which this rank cannot see fails the save
                (shard_folder / name).rename(staging / name)
            return shard_checksums

        with together(fabric):
            if fabric.is_global_zero:
                manifest = {
                    "progress": dataclasses.asdict(stepper.progress),
                    "identity": {**self.task.identity, "optimizer": stepper.optimizer.label, "seed": stepper.args.seed},
                    "choices": dataclasses.asdict(self.choices),
                    "metrics": metrics,
                }
                try:
                    self.newest = write_checkpoint(target, manifest, tensors, write_others)
                finally:
                    shutil.rmtree(shard_folder, ignore_errors=True)
                self.folder.record_event("checkpoint", step)
                self.folder.prune(stepper.args.train.keep_checkpoints)

    def _write_shards(self, shards: Shards, states: dict[str, Any], folder: Path) -> dict[str, str]:
        """Takes what is sharded out of `states`. Returns the checksums of all ranks' files, each made by its writer."""
        parallel = self.stepper.passes.parallel
        own_state = states.pop("optimizer") if self.stepper.optimizer.is_tied_to_its_layout else None
        sharded, rest = split_off_shards(parallel, shards, states)
        states.update(rest)
        with together(parallel.fabric):
            paths = write_shards(folder, sharded)
            if own_state is not None:
                paths.append(folder / own_state_file(parallel.fabric.global_rank))
                with paths[-1].open("wb") as file:
                    torch.save(own_state, file)
            checksums = {path.name: checksum_of(path) for path in paths}
        everyone: list[Any] = [None] * parallel.fabric.world_size
        torch.distributed.all_gather_object(everyone, checksums)
        return {name: checksum for each in everyone for name, checksum in each.items()}

    def finish(self) -> None:
        """Makes final/ of the newest checkpoint, with the weights in one file."""
        fabric = self.stepper.passes.parallel.fabric

        def consolidate(staging: Path) -> None:
            if holds_shards(staging):
                stored = ShardFiles(staging)
                torch.save(
                    {name: stored.weight(name) for name in stored.weight_shapes()}, staging / self.task.weights_file
                )

        with together(fabric):
            if fabric.is_global_zero and self.newest is not None:
                self.newest.copy_to(self.folder.path / FINAL, consolidate)
