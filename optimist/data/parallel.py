"""Maps a function over a stream in worker processes, in order, with only a few items in memory."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from optimist.errors import RunError

SERIAL_ITEMS = 2
MAX_WORKERS = 16

Item = TypeVar("Item")
Result = TypeVar("Result")
_function: Any = None


def map_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], most_workers: int = MAX_WORKERS
) -> Iterator[Result]:
    """The workers are forked, as a DataLoader's are. So they need no imports, and share this process's memory.

    The first items are mapped here: a small input starts no workers, and they inherit whatever those items cached.
    """
    items = iter(items)
    workers = min(most_workers, _count_workers())
    yield from map(function, itertools.islice(items, SERIAL_ITEMS if workers > 1 else None))
    following = list(itertools.islice(items, 1))
    if not following:
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
    pending: deque[Future[Result]] = deque()
    try:
        for item in itertools.chain(following, items):
            pending.append(pool.submit(_call, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool as error:
        raise RunError("a process that was tokenizing the data was killed, perhaps for lack of memory.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _count_workers() -> int:
    if sys.platform != "linux" or multiprocessing.current_process().daemon:  # forking is unsafe on macOS
        return 1
    return len(os.sched_getaffinity(0))


def _start_worker(function: Callable[..., Any]) -> None:
    global _function
    _function = function
    gc.freeze()  # a collection would copy the parent's pages
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphan would hold the cache's lock for good."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
