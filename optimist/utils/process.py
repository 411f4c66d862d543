"""Settings of the whole process: those that a command may change for good, and those that a Python call restores."""

import ctypes
import gc
import logging
import os
import platform
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from optimist.errors import RunError

# Their notices are for the authors of Lightning and torch.
_QUIET_LOGGERS = {
    "lightning.fabric": logging.WARNING,
    "lightning.pytorch": logging.WARNING,
    "torch.distributed.tensor._redistribute": logging.ERROR,
}


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Quiets Lightning. On exit it restores log levels, torch's random state and settings, and the environment."""
    import torch

    levels = {name: logging.getLogger(name).level for name in _QUIET_LOGGERS}
    environment = dict(os.environ)
    threads = torch.get_num_threads()
    cpu_rng = torch.get_rng_state()
    gpu_rngs = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    for name, level in _QUIET_LOGGERS.items():
        logging.getLogger(name).setLevel(level)
    try:
        yield
    finally:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        torch.set_rng_state(cpu_rng)
        torch.cuda.set_rng_state_all(gpu_rngs)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        if torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(is_deterministic, warn_only=only_warns)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system, which every step would then have to fault in again.

    It cannot be undone, so the commands call it and the Python functions do not.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


def start_thread(name: str) -> ThreadPoolExecutor:
    """An executor whose one thread starts now. A run that is short of memory could not start it later."""
    executor = ThreadPoolExecutor(1, name)
    try:
        executor.submit(int).result()
    except RuntimeError as error:
        raise RunError(f"cannot start the {name} thread: {error}. Check the limits on processes and memory.") from error
    return executor


@contextmanager
def importing_torch() -> Iterator[None]:
    """For a command. Garbage collection would be a fifth of the import's time, and its objects stay for good."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
