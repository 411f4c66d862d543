"""Saves a run: its checkpoints, and final/ at the end."""

import dataclasses
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from optimist.config_text import dump_config
from optimist.engine.checkpoint import Checkpoint, write_checkpoint
from optimist.engine.errors import DivergedError
from optimist.engine.folder import CONFIG_FILE, FINAL, RunFolder
from optimist.engine.launch import together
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
            own = states.pop("optimizer") if stepper.optimizer.is_tied_to_its_layout else None
            sharded, states = split_off_shards(parallel, parallel.shards, states)
            with together(fabric):
                write_shards(shard_folder, sharded)
                if own is not None:
                    torch.save(own, shard_folder / own_state_file(fabric.global_rank))
        tensors = {STATE_FILE: states} | (
            {} if parallel.shards else {self.task.weights_file: parallel.module.state_dict()}
        )

        def write_others(staging: Path) -> None:
            self.task.save_definition(staging)
            (staging / CONFIG_FILE).write_text(dump_config(stepper.args), encoding="utf-8")
            for path in shard_folder.iterdir() if parallel.shards else ():
                path.rename(staging / path.name)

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

    def finish(self) -> None:
        """Makes final/ of the newest checkpoint, with the weights in one file."""
        fabric = self.stepper.passes.parallel.fabric

        def consolidate(staging: Path) -> None:
            if holds_shards(staging):
                torch.save(ShardFiles(staging).weights(), staging / self.task.weights_file)

        with together(fabric):
            if fabric.is_global_zero and self.newest is not None:
                self.newest.copy_to(self.folder.path / FINAL, consolidate)
