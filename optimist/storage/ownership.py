"""The only code that replaces, moves or deletes anything in a run directory, a mirror or a study's folder.

Each such place has an owner.json with an id and a record of what it wrote. A checkpoint is recorded by the checksum of
its manifest, which lists its files. Whatever else is there is the user's, and stays where it is. Every change is
noted in the record before it is made, so the next launch can finish one that a kill has cut short.
"""

import hashlib
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from args import UsageError
from optimist.errors import RunError
from optimist.storage.folders import STAGING_SUFFIX, Folder, LocalFolder, files_under, staging_name
from optimist.utils import console, files

RECORD_FILE = "owner.json"
FORMAT_VERSION = 1
MANIFEST_FILE = "checkpoint.json"
DISCARDED = "discarded"
ANY_CONTENT = ""  # in the record, for a file that grows or that the user may edit
_TRASH_SUFFIX = ".optimist.deleted"


class Move(NamedTuple):
    """Of some files between two folders. With no target they are deleted. With the same one they are being uploaded."""

    source: str
    target: str | None
    files: list[str]


def read_manifest(folder: Folder, name: str) -> dict[str, Any] | None:
    """None unless that subfolder has one, undamaged."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        manifest = json.loads(folder.read(f"{name}/{MANIFEST_FILE}") or b"")
        stated = manifest.pop("checksum")
        checksum = files.fingerprint(manifest)
        if stated == checksum:
            return manifest | {"checksum": checksum}
    return None


def new_id() -> str:
    return uuid.uuid4().hex[:16]


class Owner:
    """A place's record. Reading it changes nothing: `claim` comes before all that does.

    Attributes:
        kind: run, mirror or study. Like `id`, it is None for a place without a record.
        path: Where the place was when it was last claimed.
        written: The checksum of each checkpoint and file, by name.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        record = self._read_record()
        self.id: str | None = record.get("id")
        self.kind: str | None = record.get("kind")
        self.path: str | None = record.get("path")
        self.written: dict[str, str] = record.get("written", {})
        self.moves = [Move(*move) for move in record.get("moves", [])]
        self._launch: str | None = record.get("launch")

    def claim(self, kind: str, owner_id: str) -> None:
        """Takes the place for this launch. An earlier one that is still alive can write no more."""
        self.kind = kind
        self.id = owner_id
        self._launch = new_id()
        self.path = str(self.folder.path.resolve() if isinstance(self.folder, LocalFolder) else self.folder)
        self._write_record()
        self.finish_moves()
        self.empty_trash(STAGING_SUFFIX)
        self.empty_trash()

    # What is whose

    def manifest(self, name: str) -> dict[str, Any] | None:
        """That of a checkpoint, if it is the one that was written under this name."""
        checksum = self.written.get(name)
        manifest = read_manifest(self.folder, name) if checksum else None
        return manifest if manifest and manifest["checksum"] == checksum else None

    def checkpoints(self) -> dict[str, dict[str, Any]]:
        """The manifest of each that is whole, by name."""
        changing = {name for move in self.moves if move.source != move.target for name in (move.source, move.target)}
        found = {name: self.manifest(name) for name in sorted(self.folder.list()) if name not in changing}
        return {name: manifest for name, manifest in found.items() if manifest}

    def own_files(self, name: str) -> list[str]:
        """In a checkpoint's folder."""
        manifest = self.manifest(name)
        listed = {*manifest["files"], MANIFEST_FILE} if manifest else set()
        return _manifest_last(listed.intersection(self.folder.list(name)))

    def foreign_file(self, name: str, written_there: Iterable[str] | None = None) -> str | None:
        """A file that is in the way of writing `name`. In a folder, `written_there` says which ones would be."""
        parent, _, leaf = name.rpartition("/")
        is_folder = self.folder.list(parent).get(leaf)
        if is_folder is None:
            return None
        if not is_folder:
            return None if self._is_own_file(name) else f"{self.folder}/{name}"
        others = set(files_under(self.folder, name)).difference(self.own_files(name))
        others = others if written_there is None else others.intersection(written_there)
        return f"{self.folder}/{name}/{min(others)}" if others else None

    def adopt_file(self, name: str) -> None:
        """Records a file that a release wrote, as it is now."""
        content = self.folder.read(name)
        if content is not None:
            self.written[name] = _checksum(content)

    def free_name(self, names: Iterator[str]) -> str:
        return next(name for name in names if name.rpartition("/")[2] not in self.folder.list(name.rpartition("/")[0]))

    # Files

    def write(self, name: str, content: bytes) -> None:
        """Replaces a file that the owner wrote, or adds a new one."""
        if self.written.get(name) == ANY_CONTENT:
            self._check_is_current()
            self.folder.write(name, content)
            return
        with self.staging(name) as staging:
            (staging / name).write_bytes(content)
            self.install_files(staging, "", [name])

    def install_files(self, staging: Path, into: str, names: list[str]) -> None:
        """Replaces the files of those names in the subfolder `into` with as many of them as `staging` has."""
        for name in names:
            self._refuse(self.foreign_file(_join(into, name)))
        old = [name for name in names if self.written.pop(_join(into, name), None)]
        new = [name for name in names if (staging / name).exists()]
        self.written |= {_join(into, name): _checksum((staging / name).read_bytes()) for name in new}
        self._make([Move(into, None, old), Move(staging.name, into, new)])

    def delete_files(self, names: list[str]) -> None:
        self._make([Move("", None, list(filter(self._is_own_file, names)))])

    def set_aside_files(self, names: list[str]) -> None:
        self._make([Move("", self._name_in_discarded("logs"), list(filter(self._is_own_file, names)))])

    # Checkpoints

    @contextmanager
    def staging(self, name: str) -> Iterator[Path]:
        """An empty hidden folder in a local place, in which to prepare what will be installed."""
        assert isinstance(self.folder, LocalFolder)
        path = self.folder.path / staging_name(name)
        self.finish_moves()
        self.discard_staging(name)
        path.mkdir(parents=True)
        try:
            yield path
        finally:
            self.discard_staging(name)

    def discard_staging(self, name: str) -> None:
        """Unless it is complete, and waits to be moved."""
        assert isinstance(self.folder, LocalFolder)
        if not any(move.source.startswith(staging_name(name)) for move in self.moves):
            shutil.rmtree(self.folder.path / staging_name(name), ignore_errors=True)

    def install(self, staging: Path, name: str, keep_old_as: str | None = None) -> None:
        """Makes a staged checkpoint the one called `name`. The last of that name is deleted or kept."""
        for path in (*staging.iterdir(), staging):
            files.sync(path)
        self._install(staging.name, name, keep_old_as)

    def install_all(self, staging: Path, checksums: dict[str, str]) -> None:
        """Adds the staged files and checkpoints of a restored run, in that order."""
        is_folder = self.folder.list(staging.name)
        moves = [Move(staging.name, "", [name for name in checksums if not is_folder[name]])]
        for name in filter(is_folder.__getitem__, checksums):
            moves.append(Move(f"{staging.name}/{name}", name, _manifest_last(os.listdir(staging / name))))
        for path in staging.rglob("*"):
            files.sync(path)
        self.written |= checksums
        self._make(moves)

    def upload(self, source: Path, name: str, keep_old_as: str | None = None) -> None:
        """Like `install`, for a copy of a checkpoint from elsewhere."""
        names = _manifest_last(os.listdir(source))
        # An object store moves by copying, so that is left to the checkpoints which replace another.
        is_direct = not isinstance(self.folder, LocalFolder) and name not in self.folder.list()
        where = name if is_direct else staging_name(name)
        if is_direct:
            self.written[name] = json.loads((source / MANIFEST_FILE).read_bytes())["checksum"]
        self._make([], then=Move(where, where if is_direct else None, names))
        for file in names:
            self.folder.upload(source / file, f"{where}/{file}")
        if is_direct:
            self.finish_moves()
        else:
            self._install(where, name, keep_old_as)

    def delete(self, name: str) -> None:
        """A checkpoint that the user has edited stays. The disk is freed by `empty_trash`, which may take a while."""
        own = self.own_files(name)
        if own and not self._is_edited(name):
            del self.written[name]
            self._make([Move(name, None, own)])

    def set_aside(self, name: str) -> None:
        """Moves a checkpoint to discarded/, where nothing is ever deleted. A damaged one takes its whole folder."""
        target = self._name_in_discarded(name)
        move = Move(name, target, self.own_files(name) or _manifest_last(files_under(self.folder, name)))
        self.written.pop(name, None)
        self._make([move])
        console.warn(f"moved {self.folder}/{name} to {self.folder}/{target}.")

    def empty_trash(self, suffix: str = _TRASH_SUFFIX) -> None:
        if isinstance(self.folder, LocalFolder):
            for path in self.folder.path.glob(f".*{suffix}"):
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)

    def _install(self, staged: str, name: str, keep_old_as: str | None) -> None:
        new = _manifest_last(self.folder.list(staged))
        manifest = read_manifest(self.folder, staged)
        assert manifest
        self._refuse(self.foreign_file(name, new))
        self.moves = [move for move in self.moves if move.source != staged]  # an upload is no longer to be undone
        if not keep_old_as and self._is_edited(name):
            self.set_aside(name)
        moves = [Move(staged, name, new)]
        old = self.own_files(name)
        if old:
            moves.insert(0, Move(name, keep_old_as, old))
            if keep_old_as:
                self.written[keep_old_as] = self.written[name]
        self.written[name] = manifest["checksum"]
        self._make(moves)

    def _is_own_file(self, name: str) -> bool:
        if name not in self.written:
            return False
        return self.written[name] == ANY_CONTENT or self.written[name] == _checksum(self.folder.read(name) or b"")

    def _is_edited(self, name: str) -> bool:
        """Only the files that are newer than the manifest are read, and it is written last."""
        manifest = self.manifest(name)
        if manifest is None or not isinstance(self.folder, LocalFolder):
            return False
        folder = self.folder.path / name
        completed = (folder / MANIFEST_FILE).stat().st_mtime_ns
        newer = [folder / file for file in self.own_files(name) if (folder / file).stat().st_mtime_ns > completed]
        return any(files.sha256(path) != manifest["files"][path.name] for path in newer)

    def _name_in_discarded(self, name: str) -> str:
        return self.free_name(f"{DISCARDED}/{name}-{number}" for number in itertools.count(1))

    def _refuse(self, file: str | None) -> None:
        if file:
            raise RunError(f"{file} would be overwritten, and this {self.kind} did not write it. Move it, and resume.")

    # The moves, and the record

    def cancel_pruning(self) -> None:
        """A checkpoint that a killed launch was about to delete is still whole, and the user may now name it."""
        if len(self.moves) != 1 or self.moves[0].target is not None or self.moves[0].source.startswith("."):
            return
        name = self.moves[0].source
        manifest = read_manifest(self.folder, name) if name else None
        if manifest:
            self.written[name] = manifest["checksum"]
            self.moves = []

    def finish_moves(self) -> None:
        """Each may have been made in part."""
        while self.moves:
            self._move(*self.moves[0])
            del self.moves[0]
            self._check_is_current()
            self._write_record()

    def _make(self, moves: list[Move], then: Move | None = None) -> None:
        """`then` is only noted. It undoes what the caller is about to do, unless the caller gets to its end."""
        self._check_is_current()
        self.moves = [*self.moves, *moves, *([then] if then else [])]
        self._write_record()
        if not then:
            self.finish_moves()

    def _move(self, source: str, target: str | None, names: list[str]) -> None:
        if source == target:
            if read_manifest(self.folder, source):
                return
            target = None
            self.written.pop(source, None)
        if source and target != "" and self._rename_whole(source, target, names):
            return
        # All files arrive before any leaves, so that a checkpoint is whole in one of the two folders at all times.
        if target is not None:
            for name in names:
                self.folder.begin_move(_join(source, name), _join(target, name))
        for name in reversed(names):
            self.folder.delete(_join(source, name))
        if source:
            self.folder.delete_if_empty(source)

    def _rename_whole(self, source: str, target: str | None, names: list[str]) -> bool:
        """One atomic step, if neither folder holds anything else."""
        if not isinstance(self.folder, LocalFolder) or set(files_under(self.folder, source)) != set(names):
            return False
        path = self.folder.path / (target or f".{new_id()}{_TRASH_SUFFIX}")
        if os.path.lexists(path) or not (self.folder.path / source).exists() or (target is None and not names):
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.folder.path / source).rename(path)
        files.sync(path.parent)
        return True

    def _check_is_current(self) -> None:
        if self._read_record().get("launch", self._launch) != self._launch:
            raise RunError(f"another job has taken over {self.folder}, so this one writes no more there.")

    def _read_record(self) -> dict[str, Any]:
        content = self.folder.read(RECORD_FILE)
        path = f"{self.folder}/{RECORD_FILE}"
        if content is None:
            return {}
        try:
            record = json.loads(content)
            version = int(record["format_version"])
            moves = [Move(*move) for move in record["moves"]]
            names = [*record["written"], *(name for move in moves for name in (move[0], move[1] or "", *move[2]))]
            if any(name.startswith("/") or ".." in name.split("/") for name in names):
                raise ValueError("it names a file outside its folder")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{path} is damaged, or is not Optimist's. Move it away, or choose another folder."
            ) from error
        files.check_format_version(path, version, FORMAT_VERSION)
        return record

    def _write_record(self) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "id": self.id,
            "launch": self._launch,
            "path": self.path,
            "written": self.written,
            "moves": self.moves,
        }
        self.folder.write(RECORD_FILE, json.dumps(record, indent=1).encode())


def _manifest_last(names: Iterable[str]) -> list[str]:
    """The order in which files arrive, since the manifest marks a checkpoint as complete."""
    return sorted(names, key=lambda name: (name == MANIFEST_FILE, name))


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]
