"""Checkpoints that are whole or absent. docs/formats.md describes their files."""

import hashlib
import json
import os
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
from optimist.engine.errors import RunError

FORMAT_VERSION = 1
MANIFEST_FILE = "checkpoint.json"


class BrokenCheckpointError(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def verified(cls, folder: Path) -> "Checkpoint":
        """Raises `BrokenCheckpointError` unless every file is as it was written."""
        try:
            manifest = json.loads((folder / MANIFEST_FILE).read_text(encoding="utf-8"))
            claimed, version = manifest.pop("checksum", None), manifest["format_version"]
            if version > FORMAT_VERSION:
                raise UsageError(
                    f"{folder} has format {version}, and this Optimist reads up to {FORMAT_VERSION}. Upgrade it."
                )
            if claimed != files.fingerprint(manifest):
                raise BrokenCheckpointError(f"{MANIFEST_FILE} is damaged")
            with ThreadPoolExecutor() as pool:
                found = list(pool.map(checksum_of, (folder / name for name in manifest["files"])))
            for (name, checksum), actual in zip(manifest["files"].items(), found, strict=True):
                if actual != checksum:
                    raise BrokenCheckpointError(f"{name} is damaged or cut short")
        except UsageError:
            raise
        except OSError as error:
            raise BrokenCheckpointError(f"{Path(error.filename or folder).name}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BrokenCheckpointError(f"{MANIFEST_FILE} is damaged") from error
        return cls(folder, manifest)

    @property
    def step(self) -> int:
        return self.manifest["progress"]["step"]

    def tensors(self, name: str) -> Any:
        try:
            return torch.load(self.folder / name, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise UsageError(f"{self.folder / name} holds objects that only running code could restore.") from error

    def copy_to(self, target: Path, amend: Callable[[Path], None]) -> None:
        """The large files are linked where the file system allows it."""
        with files.staged_folder(target) as staging:
            for name in (*self.manifest["files"], MANIFEST_FILE):
                try:
                    (os.link if name.endswith((".pth", ".pt", ".distcp")) else shutil.copyfile)(
                        self.folder / name, staging / name
                    )
                except OSError:
                    shutil.copyfile(self.folder / name, staging / name)
            amend(staging)


def write_checkpoint(
    folder: Path, manifest: dict[str, Any], tensors: dict[str, Any], write_others: Callable[[Path], dict[str, str]]
) -> Checkpoint:
    """`write_others` adds files, and returns the checksums of any for which it has them."""
    try:
        with files.staged_folder(folder) as staging:
            known = write_others(staging)
            for name, content in tensors.items():
                with (staging / name).open("wb") as file:
                    torch.save(content, file)
            checksums = {path.name: known.get(path.name) or checksum_of(path) for path in sorted(staging.iterdir())}
            manifest = {"format_version": FORMAT_VERSION, **manifest, "files": checksums}
            text = json.dumps({**manifest, "checksum": files.fingerprint(manifest)}, indent=2)
            (staging / MANIFEST_FILE).write_text(text, encoding="utf-8")
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch hides a full disk
        raise RunError(f"cannot save {folder}: {cause}. Earlier checkpoints are untouched.") from error
    return Checkpoint(folder, manifest)


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
