"""Checks a checkpoint's files on all ranks at once, since one rank would need hours for terabytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optimist.checkpoint.format import Checkpoint, DamagedCheckpointError, OpenCheckpoint
from optimist.distributed.collectives import all_gather
from optimist.distributed.strategy import Strategy


@contextmanager
def checkpoint_opener(strategy: Strategy) -> Iterator[OpenCheckpoint]:
    """All ranks enter it. Those that write checkpoints call what it yields, and the others help until rank 0 leaves."""
    fabric = strategy.fabric

    def doubtful_files(checkpoint: Checkpoint) -> set[str]:
        own = set(sorted(checkpoint.manifest["files"])[fabric.global_rank :: fabric.world_size])
        try:
            Checkpoint.open(checkpoint.folder, own.__contains__)
            own = set()
        except DamagedCheckpointError:
            pass
        return set().union(*all_gather(fabric, own))

    def open_together(folder: Path) -> Checkpoint:
        doubtful = doubtful_files(fabric.broadcast(Checkpoint.open(folder, lambda _: False)))
        # Rank 0 looks at those itself: a rank that cannot see the folder must not get a good checkpoint discarded.
        return Checkpoint.open(folder, doubtful.__contains__)

    if fabric.world_size == 1 or strategy.checkpoint_subdir is not None:
        yield Checkpoint.open
    elif fabric.is_global_zero:
        try:
            yield open_together
        finally:
            fabric.broadcast(None)
    else:
        while checkpoint := fabric.broadcast(None):
            doubtful_files(checkpoint)
        yield Checkpoint.open
