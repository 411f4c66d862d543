"""Saves and loads a run's checkpoints. They are written from a copy, while training continues."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor

from args import UsageError
from optimist.checkpoint.format import Checkpoint, DamagedCheckpointError, checksums_of, save_tensors, write_checkpoint
from optimist.checkpoint.run_dir import RunDirectory
from optimist.checkpoint.sharded import ShardFiles, is_sharded, write_shards
from optimist.checkpoint.state import STATE_FILE, load_states, rank_state_file, take_sharded
from optimist.checkpoint.streaming import stream_state_dict
from optimist.checkpoint.verification import checkpoint_opener
from optimist.config.sources import dump_config
from optimist.distributed.collectives import all_gather, collective_timeout, sync_errors
from optimist.distributed.strategy import Strategy
from optimist.distributed.watchdog import watch_work
from optimist.errors import DivergedError
from optimist.interfaces import Stateful
from optimist.storage.folders import staging_name
from optimist.storage.layout import CONFIG_FILE, FINAL
from optimist.utils import console
from optimist.utils.process import start_thread

Checksums = dict[str, str]


class CheckpointManager:
    """All ranks call its methods. One save is under way at a time.

    Args:
        parts: What has state besides the weights, by the key that it is stored under.
        optimizer_per_rank: Whether each rank saves its optimizer's state as it is, since it cannot be resharded.
        save_files: Adds the model's definition and the tokenizer to a checkpoint.
        on_saved: Called with each checkpoint's folder once it is complete.
    """

    def __init__(
        self,
        run_dir: RunDirectory,
        strategy: Strategy,
        parts: Mapping[str, Stateful],
        optimizer_per_rank: bool,
        save_files: Callable[[Path], None],
        on_saved: Callable[[Path], None],
    ) -> None:
        self.run_dir = run_dir
        self.strategy = strategy
        self.fabric = strategy.fabric
        self.args = strategy.args
        self.parts = parts
        self.optimizer_per_rank = optimizer_per_rank
        self.save_files = save_files
        self.on_saved = on_saved
        self.newest = run_dir.own_checkpoint
        """The newest step-* folder. Only the ranks that write keep it current."""
        self.saved_step = self.newest.step if self.newest else None
        self.has_final = False
        self.writer = start_thread("checkpoint")
        self.group: Any = dist.new_group(None, collective_timeout(self.args), "gloo") if strategy.shards else None
        """The writer threads' own, so that their collectives never meet those of training."""
        self.pending: tuple[Future[Checkpoint | None], Path, set[int]] | None = None

    def load_states(self, checkpoint: Checkpoint) -> None:
        states = load_states(checkpoint, self.strategy.shards)
        if self.optimizer_per_rank:
            states["optimizer"] = checkpoint.load(rank_state_file(self.fabric.global_rank))
        for key, state in states.items():
            if key in self.parts:
                self.parts[key].load_state_dict(state)
            else:
                console.warn(f"{checkpoint.folder} holds the state of {key}, which this run does not have.")

    def collect_states(self) -> dict[str, Any]:
        states = {key: part.state_dict() for key, part in self.parts.items()}
        states = {key: state for key, state in states.items() if state}
        for key in states.keys() - {"optimizer"}:
            _check_loadable(states[key], key)
        return states

    def save(self, manifest: dict[str, Any], kept_steps: set[int], name: str | None = None) -> None:
        """Returns once it has a copy. By default the checkpoint is named after its step, and old ones are removed."""
        self.wait()
        model = self.strategy.model
        step = manifest["progress"]["step"]
        target = self.run_dir.path / name if name else self.run_dir.step_folder(step)
        self.saved_step = self.saved_step if name else step
        with sync_errors(self.fabric):
            sums = torch.stack([param.sum(dtype=torch.float32) for param in self.strategy.trained_parameters])
            if not sums.isfinite().all():
                raise DivergedError(f"the weights are not finite after step {step}. Try a lower optim.learning_rate.")
            states = self.collect_states()

        weights = self.strategy.saved_weights()
        tensors: dict[str, Any] = {STATE_FILE: states}
        sharded = rank_state = None
        shards = self.strategy.shards
        if shards:
            rank_state = self._snapshot(states.pop("optimizer")) if self.optimizer_per_rank else None
            sharded = self._snapshot(take_sharded(shards, weights, states))
            self._warn_of_unsaved_shards(states)
        else:
            tensors[model.weights_file] = weights
        tensors = self._snapshot(tensors) if self.run_dir.is_writer else {}
        self.pending = (
            self.writer.submit(self._write, target, manifest, tensors, sharded, rank_state),
            target,
            kept_steps,
        )
        if not self.args.train.save_in_background:
            self.wait()

    @property
    def is_writing(self) -> bool:
        """Once no rank is, `wait` returns at once."""
        return self.pending is not None and not self.pending[0].done()

    def wait(self) -> None:
        """Older checkpoints are removed only when this one is complete on every rank."""
        if self.pending is None:
            return
        future, target, kept_steps = self.pending
        self.pending = None
        with self._watching("saving"), sync_errors(self.fabric):
            written = future.result()
        with sync_errors(self.fabric):
            if written and target == self.run_dir.step_folder(written.step):
                self.newest = written
                self.run_dir.record_event("checkpoint", written.step)
                if self.args.train.keep_checkpoints:
                    self.run_dir.prune(self.args.train.keep_checkpoints, kept_steps)
            if written:
                self.writer.submit(self.run_dir.owner.empty_trash)
        self.on_saved(target)

    def save_final(self) -> None:
        """Makes final/ from the newest checkpoint, with the weights in one file."""

        def consolidate(staging: Path) -> None:
            path = staging / self.strategy.model.weights_file
            if is_sharded(staging) and not path.exists():
                stored = ShardFiles(staging)
                stream_state_dict(((name, stored.weight(name)) for name in stored.weight_shapes()), path)

        self.wait()
        with self._watching("saving"), sync_errors(self.fabric):
            if self.run_dir.is_writer and self.newest is not None and not self._is_final(self.newest):
                with self.run_dir.writing(FINAL) as staging:
                    self.newest.copy_to(staging, consolidate)
        self.has_final = True
        self.on_saved(self.run_dir.path / FINAL)

    def roll_back(self, step: int) -> RunDirectory | None:
        """The run directory as it would resume from its newest valid checkpoint up to that step, if it has one."""
        self.wait()
        with self._watching("rolling back"), checkpoint_opener(self.strategy) as open_checkpoint:
            found = self.run_dir.rolled_back_to(step, open_checkpoint) if self.run_dir.is_writer else None
        earlier = self.strategy.broadcast(found)
        if earlier and earlier.checkpoint:
            self.newest = earlier.checkpoint
            self.saved_step = earlier.checkpoint.step
            self.has_final = False
        return earlier

    def finish_writing(self) -> None:
        self.writer.shutdown()

    def close(self) -> None:
        self.finish_writing()
        if self.group is not None:
            dist.destroy_process_group(self.group)
            self.group = None

    def _is_final(self, checkpoint: Checkpoint) -> bool:
        """Whether an earlier launch has made final/ from it, and final/ still has its weights."""
        final = self.run_dir.owner.manifest(FINAL)
        if final is None or not checkpoint.manifest["files"].items() <= final["files"].items():
            return False
        with suppress(DamagedCheckpointError):
            return bool(Checkpoint.open(self.run_dir.path / FINAL, self.strategy.model.weights_file.__eq__))
        return False

    def _watching(self, what: str) -> AbstractContextManager[None]:
        def record() -> None:
            if self.run_dir.is_writer:
                self.run_dir.record_event("stall", self.saved_step or 0)

        return watch_work(self.args.train.stall_timeout, what, record)

    def _warn_of_unsaved_shards(self, states: dict[str, Any]) -> None:
        """What is left in `states` is saved from rank 0 alone."""
        sums = {
            key: repr(apply_to_collection(state, Tensor, lambda tensor: tensor.float().sum().item()))
            for key, state in states.items()
            if key != "optimizer"
        }
        first, *others = all_gather(self.fabric, sums)
        for key in sorted({key for other in others for key in first | other if first.get(key) != other.get(key)}):
            console.warn(
                f"the state of {key} differs between ranks, and all would resume with rank 0's. "
                "Keep shards of parameters as {'state': {parameter_name: {key: tensor}}}."
            )

    def _snapshot(self, content: Any) -> Any:
        """A copy on the CPU that the next steps cannot change. A tied weight is copied once."""
        copies: dict[int, Tensor] = {}

        def copy(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.detach().to("cpu", copy=self.args.train.save_in_background)
            return copies[id(tensor)]

        return apply_to_collection(content, Tensor, copy)

    def _write(
        self, target: Path, manifest: dict[str, Any], tensors: dict[str, Any], sharded: Any, rank_state: Any
    ) -> Checkpoint | None:
        """Runs in the writer thread."""
        shard_folder = target.with_name(staging_name(f"{target.name}.shards"))

        def write_others(staging: Path) -> Checksums:
            self.save_files(staging)
            (staging / CONFIG_FILE).write_text(dump_config(self.args), encoding="utf-8")
            for name in checksums:  # by name, so that a file which this rank cannot see fails the save
                (shard_folder / name).rename(staging / name)
            return checksums

        try:
            checksums = self._write_shards(shard_folder, sharded, rank_state) if sharded else {}
            if not self.run_dir.is_writer:
                return None
            with self.run_dir.writing(target.name) as staging:
                stored = write_checkpoint(staging, manifest, tensors, write_others)
            return Checkpoint(target, stored)
        finally:
            if self.run_dir.is_writer:
                self.run_dir.owner.discard_staging(f"{target.name}.shards")

    def _write_shards(self, folder: Path, sharded: dict[str, Tensor], rank_state: Any) -> Checksums:
        """Writes this rank's files, and returns the checksums of all ranks' files."""
        with sync_errors(self.fabric, self.group):
            paths = write_shards(folder, sharded, self.group)
            if rank_state is not None:
                paths.append(folder / rank_state_file(self.fabric.global_rank))
                save_tensors(rank_state, paths[-1])
            own = checksums_of(paths)
        return {name: checksum for each in all_gather(self.fabric, own, self.group) for name, checksum in each.items()}


def _check_loadable(value: Any, key: str) -> None:
    """Checkpoints are loaded without running code, so any other object would be saved and then be unreadable."""
    if type(value) in (dict, OrderedDict, Counter, list, tuple, set):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_loadable(item, key)
    elif not (torch.is_tensor(value) or type(value) in (int, float, bool, str, bytes, type(None))):
        raise UsageError(
            f"the state of {key} holds a {type(value).__name__}. "
            "state_dict may return only tensors, numbers, strings, and lists and dicts of them."
        )
