"""Weighs the files that a folder's listing skips against those that it reads."""

import glob
import shlex
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from optimist.storage import remote
from optimist.utils import console
from optimist.utils.refusals import refuse_new_run

SNIFFED_BYTES = 1024


def check_skipped(
    option: str, folder: str, read: dict[Path, float], skipped: dict[Path, float], is_known: Callable[[Path], bool]
) -> None:
    """Both map a file to its weight, which is about its bytes of data. `is_known` says if it is in a format of data."""
    by_suffix = defaultdict(list)
    for path in sorted(skipped, key=str):
        by_suffix[path.suffix].append(path)
    weights = {
        suffix: sum(map(skipped.__getitem__, paths))
        for suffix, paths in by_suffix.items()
        if is_known(paths[0]) or _is_text(paths[0])
    }
    if sum(weights.values()) <= sum(read.values()):
        return
    others = by_suffix[max(weights, key=weights.__getitem__)]
    chosen = sorted(read, key=lambda path: (-read[path], str(path)))
    refuse_new_run(
        f"{option}: {folder} has more data in files that would be skipped, such as {others[0]}, than in those that "
        f"would be read, such as {chosen[0]}. Say which are the data:",
        {
            f"For the {console.plural(len(paths), f'{paths[0].suffix} file'.strip())}": _flag(option, folder, paths)
            for paths in (others, [path for path in chosen if path.suffix == chosen[0].suffix])
        },
    )


def _flag(option: str, folder: str, paths: list[Path]) -> str:
    pattern = f"{glob.escape(folder.rstrip('/'))}/**/*{paths[0].suffix}"
    return f"--{option} {shlex.quote(pattern if paths[1:] else str(paths[0]))}"


def _is_text(path: Path) -> bool:
    """Images, weights and archives are no data here."""
    try:
        if isinstance(path, remote.RemotePath):
            return b"\0" not in path.read_range(0, min(SNIFFED_BYTES, path.stat().st_size))
        with path.open("rb") as file:
            return b"\0" not in file.read(SNIFFED_BYTES)
    except OSError:
        return False
