"""Which data is a federated participant's own."""

import dataclasses
from typing import Any, TypeVar

from args import DataArgs, UsageError
from optimist.data.sources import find_files

Data = TypeVar("Data", bound=DataArgs)
PLACEHOLDER = "{rank}"


def own_data(data: Data, rank: int, ranks: int, ranks_here: int) -> Data:
    """The arguments with this rank's paths alone. `ranks_here` are those on its machine."""
    path, val_path = _filled(data.path, rank), _filled(data.val_path, rank)
    if path == data.path and ranks > 1:
        if isinstance(path, list) and len(path) == ranks and isinstance(path[0], str):
            path = path[rank]
        elif ranks_here > 1 or not isinstance(path, str):
            sources = find_files(path, data, "data.path") if isinstance(path, str) else []
            if len(sources) != ranks:
                raise UsageError(
                    f"each of the {ranks} participants needs its own data. Give data.path a list of {ranks} paths, a "
                    f"folder or glob of {ranks} files, or a path with {PLACEHOLDER} in it.",
                    "data.path",
                )
            path = str(sources[rank].path)
    return dataclasses.replace(data, path=path, val_path=val_path)


def _filled(paths: Any, rank: int) -> Any:
    if isinstance(paths, list):
        return [_filled(path, rank) for path in paths]
    if isinstance(paths, dict):
        return {key: _filled(path, rank) for key, path in paths.items()}
    return paths.replace(PLACEHOLDER, str(rank)) if isinstance(paths, str) else paths
