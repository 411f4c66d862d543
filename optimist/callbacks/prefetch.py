"""Reads the coming steps' samples from an object store, so that they are in memory when they are needed."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from optimist.callbacks.base import Callback, TrainerView
from optimist.data.sampler import Sampler, select_subset
from optimist.data.training_data import TrainingData
from optimist.planning.schedule import TrainingSchedule
from optimist.utils.ranges import split_evenly

THREADS = 32
SAMPLES_AHEAD = 256  # of this rank, and at least two steps


class Prefetch(Callback):
    """The results are dropped: the source keeps the bytes, and a failure shows again when the trainer reads them."""

    def __init__(
        self, data: TrainingData, sampler: Callable[[], Sampler], schedule: Callable[[], TrainingSchedule]
    ) -> None:
        """A rollback replaces the sampler and the schedule."""
        self.data = data
        self.sampler = sampler
        self.schedule = schedule
        self.pool = ThreadPoolExecutor(THREADS, "prefetch")
        self.next_position = 0

    def on_train_start(self, trainer: TrainerView) -> None:
        if trainer.args.eval.initial_validation and not trainer.state.step:
            self._fetch_validation(trainer)

    def on_step_start(self, trainer: TrainerView) -> None:
        state = dataclasses.replace(trainer.state)
        args = trainer.args
        samples = 0
        dataset_index = trainer.fabric.global_rank if args.has_data_per_rank() else 0
        while state.step < trainer.total_steps and (samples < SAMPLES_AHEAD or state.step < trainer.state.step + 3):
            positions = self.schedule().advance(state, dataset_index)[1]
            samples += max(1, len(positions) // trainer.strategy.data_ranks)
            if positions.start >= self.next_position:
                self._fetch(trainer, self.sampler(), positions)
                self.next_position = positions.stop
        step = trainer.state.step + 1
        if (step == trainer.total_steps and args.eval.final_validation) or not step % (args.eval.interval or step + 1):
            self._fetch_validation(trainer)

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)

    def _fetch_validation(self, trainer: TrainerView) -> None:
        for dataset in self.data.validation.values():
            self._fetch(trainer, *select_subset(dataset, trainer.args.validation_samples(), trainer.args.eval.shuffle))

    def _fetch(self, trainer: TrainerView, sampler: Sampler, positions: range) -> None:
        for position in split_evenly(positions, trainer.strategy.data_ranks)[trainer.strategy.data_rank]:
            self.pool.submit(sampler.batch, [position])
