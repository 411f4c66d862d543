"""Runs a study's jobs in long-lived worker processes, one per core or GPU."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from args import PretrainArgs, UsageError
from optimist.errors import RunError, StoppedError
from optimist.study.execution import Train, execute, train_one
from optimist.study.runs import Result, hash_class_source, hash_users_code, load_result, run_name
from optimist.utils import console
from optimist.utils.process import keep_freed_memory
from optimist.utils.signals import STOP_SIGNALS, handle_signals
from optimist.utils.urls import without_credentials

Job = tuple[str, PretrainArgs]  # a label and the run's arguments
START_METHOD = "spawn"  # a forked process cannot use CUDA

_stopping: Any = None  # in a worker, the shared flag that says that the study is stopping


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_directory(runs_dir: Path, args: PretrainArgs, inputs: Any) -> Path:
    return runs_dir / run_name(args, [inputs, without_credentials(args.data.val_path)])


class Pool:
    def __init__(self, runs_dir: Path, inputs: Any, workers: int | None, gpus: int, train: Train = train_one) -> None:
        self.train = train
        self.runs_dir = runs_dir
        self.inputs = inputs
        for cached in (hash_class_source, hash_users_code):  # once per study, because each worker imports a class once
            cached.cache_clear()
        self.attempted: set[Path] = set()
        self.workers = workers or gpus or usable_cores()
        self.threads = max(1, min(torch.get_num_threads(), usable_cores() // self.workers))
        context = multiprocessing.get_context(START_METHOD)
        started = context.Value("i", 0)
        self.stopping = context.RawValue("b", False)
        shared = (started, self.stopping, gpus, self.threads)
        self.executor = ProcessPoolExecutor(self.workers, context, _start_worker, shared)
        self.other_children = set(multiprocessing.active_children())

    def __enter__(self) -> "Pool":
        self.handlers = ExitStack()
        self.handlers.enter_context(handle_signals(STOP_SIGNALS, _raise_stopped))
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self.handlers.close()
        if failure:
            self.stopping.value = True
            for worker in set(multiprocessing.active_children()) - self.other_children:
                worker.terminate()  # a worker that is training saves first
        self.executor.shutdown(cancel_futures=True)

    def run(self, title: str, jobs: list[Job], cost: Callable[[PretrainArgs], float]) -> list[Result]:
        """Returns each job's result. Finished runs are reused, and the most expensive of the others start first."""
        run_dirs = [self.run_dir(args) for _, args in jobs]
        missing = {path: job for path, job in zip(run_dirs, jobs, strict=True) if self._is_missing(path)}
        self.attempted.update(missing)
        message = f"{title}: {console.plural(len(missing), 'run')}"
        reused = len(set(run_dirs)) - len(missing)
        if reused:
            message += f", and {reused} reused"
        console.say(message)
        if missing:
            self._execute(missing, cost)
        return [result for path in run_dirs if (result := load_result(path))]

    def run_dir(self, args: PretrainArgs) -> Path:
        return run_directory(self.runs_dir, args, self.inputs)

    def _is_missing(self, run_dir: Path) -> bool:
        """A run that failed gets one more try in each launch of the study."""
        result = load_result(run_dir)
        return result is None or (result.failed and run_dir not in self.attempted)

    def _execute(self, jobs: dict[Path, Job], cost: Callable[[PretrainArgs], float]) -> None:
        costs = {path: max(1, round(cost(args))) for path, (_, args) in jobs.items()}
        order = sorted(jobs, key=lambda path: -costs[path])
        futures = {self.executor.submit(_work, jobs[path][1], path, self.train): path for path in order}
        done = 0
        with console.ProgressBar("  done", sum(costs.values()), as_percentage=True) as bar:
            for future in as_completed(futures):
                path = futures[future]
                label, _ = jobs[path]
                try:
                    future.result()
                except (UsageError, RunError) as error:
                    raise type(error)(f"{label}: {error}") from error
                except BrokenProcessPool as error:
                    raise RunError("a worker died. If memory ran out, resume with fewer --workers.") from error
                done += costs[path]
                result = load_result(path)
                outcome = "diverged" if result is None or result.loss is None else f"{result.loss:.4f}"
                if result and result.failed:
                    outcome = "failed"
                    console.warn(console.printable(f"{label} failed, and the study goes on: {result.diverged}"))
                bar.show(done, f"{label}: {outcome}")


def _raise_stopped(*_: object) -> None:
    raise StoppedError


def _start_worker(started: Any, stopping: Any, gpus: int, threads: int) -> None:
    global _stopping
    _stopping = stopping
    with started.get_lock():
        index = started.value
        started.value += 1
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[index % gpus]
    else:
        keep_freed_memory()
    torch.set_num_threads(threads)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a stopped worker would leak with a warning
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # between runs, the parent process handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)


def _work(args: PretrainArgs, run_dir: Path, train: Train) -> None:
    try:
        if not _stopping.value:
            execute(args, run_dir, train)
    except StoppedError:
        os._exit(0)  # otherwise this worker would start the next run
    finally:
        # A run in its last step can absorb the signal. Its worker must not return to the queue of jobs, whose lock a
        # terminated worker may hold forever.
        if _stopping.value:
            os._exit(0)
