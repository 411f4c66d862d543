"""Spreads runs over worker processes that live as long as the study, one to a core or GPU."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from args import PretrainArgs, UsageError
from optimist import console
from optimist.errors import RunError
from optimist.signals import STOP_SIGNALS, handling
from optimist.study.runs import Result, StoppedError, execute, hash_class_source, run_name, stored_result

_stopping: Any = None  # in a worker, whether the study is ending


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    def __init__(self, folder: Path, inputs: Any, workers: int | None, gpus: int) -> None:
        self.folder, self.inputs = folder, inputs
        hash_class_source.cache_clear()  # hashed once per study, because each worker imports the class once
        self.workers = workers or gpus or usable_cores()
        self.threads = max(1, min(torch.get_num_threads(), usable_cores() // self.workers))
        context = multiprocessing.get_context("spawn")
        started = context.Value("i", 0)
        self.stopping = context.RawValue("b", False)
        shared = (started, self.stopping, gpus, self.threads)
        self.executor = ProcessPoolExecutor(self.workers, context, _start_worker, shared)
        self.others = set(multiprocessing.active_children())

    def __enter__(self) -> "Pool":
        self.handlers = ExitStack()
        self.handlers.enter_context(handling(STOP_SIGNALS, _raise_stopped))
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self.handlers.close()
        if failure:
            self.stopping.value = True
            for worker in set(multiprocessing.active_children()) - self.others:
                worker.terminate()  # a worker that is training saves first
        self.executor.shutdown(cancel_futures=True)

    def run(
        self, title: str, jobs: list[tuple[str, PretrainArgs]], cost: Callable[[PretrainArgs], float]
    ) -> list[Result]:
        """The result of each labelled job. Finished runs are reused, and the dearest of the others start first."""
        folders = [self.run_dir(args) for _, args in jobs]
        missing = {folder: job for folder, job in zip(folders, jobs, strict=True) if stored_result(folder) is None}
        reused = len(set(folders)) - len(missing)
        console.say(f"{title}: {console.plural(len(missing), 'run')}" + f", and {reused} reused" * bool(reused))
        if missing:
            self._execute(missing, cost)
        return [result for folder in folders if (result := stored_result(folder))]

    def run_dir(self, args: PretrainArgs) -> Path:
        return self.folder / run_name(args, [self.inputs, args.data.val_path])

    def _execute(self, jobs: dict[Path, tuple[str, PretrainArgs]], cost: Callable[[PretrainArgs], float]) -> None:
        costs = {folder: max(1, round(cost(args))) for folder, (_, args) in jobs.items()}
        order = sorted(jobs, key=lambda folder: -costs[folder])
        futures = {self.executor.submit(_work, jobs[folder][1], folder): folder for folder in order}
        done = 0
        with console.ProgressBar("  done", sum(costs.values()), as_percentage=True) as bar:
            for future in as_completed(futures):
                folder = futures[future]
                try:
                    future.result()
                except (UsageError, RunError) as error:
                    raise type(error)(f"{jobs[folder][0]}: {error}") from error
                except BrokenProcessPool as error:
                    raise RunError(
                        "a worker died. If memory ran out, use fewer --workers. The study resumes."
                    ) from error
                done += costs[folder]
                result = stored_result(folder)
                outcome = "diverged" if result is None or result.loss is None else f"{result.loss:.4f}"
                bar.show(done, f"{jobs[folder][0]}: {outcome}")


def _raise_stopped(*_: object) -> None:
    raise StoppedError


def _start_worker(started: Any, stopping: Any, gpus: int, threads: int) -> None:
    global _stopping
    _stopping = stopping
    with started.get_lock():
        index, started.value = started.value, started.value + 1
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[index % gpus]
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # between runs, Ctrl-C is the study's to handle
    threading.Thread(target=_die_with_the_study, daemon=True).start()


def _die_with_the_study() -> None:
    if study := multiprocessing.parent_process():
        study.join()
        os._exit(1)


def _work(args: PretrainArgs, folder: Path) -> None:
    with suppress(StoppedError):
        if not _stopping.value:  # a run that was in its last step has taken the signal and finished
            return execute(args, folder)
    os._exit(0)  # or this worker would take the next run
