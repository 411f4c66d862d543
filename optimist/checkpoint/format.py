"""Checkpoints, written atomically and checksummed. docs/formats.md describes their files."""

import hashlib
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
from optimist import files
from optimist.errors import RunError

FORMAT_VERSION = 1
MANIFEST_FILE = "checkpoint.json"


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
        """The large files are linked where the file system allows it."""
        with files.staged_folder(target) as staging:
            for name in self.manifest["files"]:
                copy = files.link_or_copy if name.endswith((".pth", ".pt", ".lora", ".distcp")) else shutil.copyfile
                copy(self.folder / name, staging / name)
            amend(staging)
            _write_manifest(staging, self.manifest, self.manifest["files"])


OpenCheckpoint = Callable[[Path], Checkpoint]


def write_checkpoint(
    folder: Path, manifest: dict[str, Any], tensors: dict[str, Any], write_others: Callable[[Path], dict[str, str]]
) -> Checkpoint:
    """`write_others` adds files, and returns the checksums of any for which it has them."""
    try:
        with files.staged_folder(folder) as staging:
            known = write_others(staging)
            for name, content in tensors.items():
                save_tensors(content, staging / name)
            manifest = _write_manifest(staging, {"format_version": FORMAT_VERSION, **manifest}, known)
    except OSError as error:
        raise RunError(f"cannot save {folder}: {error}. Earlier checkpoints are untouched.") from error
    return Checkpoint(folder, manifest)


def _write_manifest(folder: Path, manifest: dict[str, Any], known: dict[str, str]) -> dict[str, Any]:
    others = [path for path in sorted(folder.iterdir()) if path.name not in known]
    manifest = manifest | {"files": known | checksums_of(others)}
    text = json.dumps({**manifest, "checksum": files.fingerprint(manifest)}, indent=2)
    (folder / MANIFEST_FILE).write_text(text, encoding="utf-8")
    return manifest


def save_tensors(content: Any, path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(content, file)
    except RuntimeError as error:  # torch hides a full disk behind one
        raise OSError(str(error.__context__ if isinstance(error.__context__, OSError) else error)) from error


def checksums_of(paths: list[Path]) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        return dict(zip((path.name for path in paths), pool.map(_checksum, paths), strict=True))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
