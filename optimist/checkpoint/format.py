"""Checkpoints and their checksums. docs/reference/formats.md describes their files."""

import json
import pickle
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from args import UsageError
from optimist.storage import layout
from optimist.storage.ownership import MANIFEST_FILE
from optimist.utils import files

FORMAT_VERSION = 1


class DamagedCheckpointError(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path, is_checked: Callable[[str], bool] = bool) -> "Checkpoint":
        """Raises `DamagedCheckpointError` unless every file that `is_checked` is as it was written."""
        try:
            manifest = json.loads((folder / MANIFEST_FILE).read_text(encoding="utf-8"))
            if manifest.pop("checksum", None) != files.fingerprint(manifest):
                raise DamagedCheckpointError(f"{MANIFEST_FILE} is damaged")
            files.check_format_version(folder, manifest["format_version"], FORMAT_VERSION)
            names = list(filter(is_checked, manifest["files"]))
            for name, actual in checksums_of([folder / name for name in names]).items():
                if actual != manifest["files"][name]:
                    raise DamagedCheckpointError(f"{name} is damaged or truncated")
        except UsageError:
            raise
        except OSError as error:
            raise DamagedCheckpointError(f"{Path(error.filename or folder).name}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpointError(f"{MANIFEST_FILE} is damaged") from error
        return cls(folder, manifest)

    @property
    def step(self) -> int:
        return self.manifest["progress"]["step"]

    def load(self, name: str, mmap: bool = False) -> Any:
        try:
            return torch.load(self.folder / name, map_location="cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError as error:
            raise UsageError(f"{self.folder / name} holds objects that only running code could restore.") from error

    def copy_to(self, target: Path, amend: Callable[[Path], None]) -> None:
        """Into an empty folder. The large files are linked where the file system allows it."""
        for name in self.manifest["files"]:
            link_tensors_or_copy(self.folder / name, target / name)
        amend(target)
        write_manifest(target, self.manifest, self.manifest["files"])


OpenCheckpoint = Callable[[Path], Checkpoint]


def link_tensors_or_copy(source: Path, target: Path) -> None:
    """A small file is copied, since a user who edits one means only that one."""
    if layout.is_tensor_file(source.name):
        files.link_or_copy(source, target)
    else:
        shutil.copyfile(source, target)


def write_checkpoint(
    folder: Path, manifest: dict[str, Any], tensors: dict[str, Any], write_others: Callable[[Path], dict[str, str]]
) -> dict[str, Any]:
    """Fills an empty folder, and returns the manifest as stored.

    `write_others` adds files, and returns the checksums of any for which it has them.
    """
    known = write_others(folder)
    for name, content in tensors.items():
        save_tensors(content, folder / name)
    return write_manifest(folder, manifest, known)


def write_manifest(folder: Path, manifest: dict[str, Any], known: dict[str, str]) -> dict[str, Any]:
    others = [path for path in sorted(folder.iterdir()) if path.name not in known]
    manifest = {"format_version": FORMAT_VERSION} | manifest | {"files": known | checksums_of(others)}
    text = json.dumps({**manifest, "checksum": files.fingerprint(manifest)}, indent=2)
    (folder / MANIFEST_FILE).write_text(text, encoding="utf-8")
    return manifest


def save_tensors(content: Any, path: Path, wrap_file: Callable[[Any], Any] = lambda file: file) -> None:
    try:
        with path.open("wb") as file:
            torch.save(content, wrap_file(file))
    except RuntimeError as error:  # torch hides a full disk behind one
        raise OSError(str(error.__context__ if isinstance(error.__context__, OSError) else error)) from error


def checksums_of(paths: list[Path]) -> dict[str, str]:
    try:
        with ThreadPoolExecutor() as pool:
            checksums = list(pool.map(files.sha256, paths))
    except RuntimeError:  # the process can start no more threads
        checksums = list(map(files.sha256, paths))
    return dict(zip((path.name for path in paths), checksums, strict=True))
