"""A run directory's copy at a URL: whose it is, and bringing it up to date. It does not import torch."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from args import UsageError
from optimist.errors import RunError
from optimist.storage import layout
from optimist.storage.folders import STAGING_SUFFIX, LocalFolder, open_folder
from optimist.storage.layout import BEST, CONFIG_FILE, EVENTS_FILE, FINAL, METRICS_FILE
from optimist.storage.ownership import ANY_CONTENT, DISCARDED, MANIFEST_FILE, Owner, read_manifest
from optimist.utils import files, urls

RUN_FILES = (EVENTS_FILE, CONFIG_FILE, METRICS_FILE)
_OTHER_MIRROR = "choose another --mirror, or turn it off with --mirror false"

Manifest = dict[str, Any]


class Mirror:
    """One that a release wrote has no record, and is recognized by its content."""

    def __init__(self, url: str) -> None:
        if urls.is_http(url):
            raise UsageError("mirror: a web server cannot be written to. Give an object store or a folder.", "mirror")
        if urls.has_lost_credentials(url):
            raise UsageError(f"mirror: the credentials of {url} were not stored. Give the URL again.", "mirror")
        self.folder = open_folder(url)
        self.owner = Owner(self.folder)
        self.names = self.folder.list()
        if self.owner.kind in ("run", "study") or layout.PROVENANCE_FILE in self.names:
            raise UsageError(f"the mirror {self.folder} is a run's or a study's own folder. Choose another --mirror.")
        self.events = self.folder.read(EVENTS_FILE) or b""
        if self.owner.id is None and self.events.startswith(b'{"event": '):
            self.owner.written = dict.fromkeys(RUN_FILES, ANY_CONTENT)
            manifests = {name: read_manifest(self.folder, name) for name in self.names if self.names[name]}
            self.owner.written |= {name: manifest["checksum"] for name, manifest in manifests.items() if manifest}
        self.found = self.owner.checkpoints()
        """Its checkpoints when it was opened."""

    @property
    def can_be_resumed(self) -> bool:
        return any(layout.is_step(name) or name == FINAL for name in self.found)

    def check(self, run: Owner, run_id: str, resumed: Manifest | None, may_restart: bool) -> None:
        """Refuses a mirror that this run may not write to.

        Args:
            resumed: The manifest of the run's own checkpoint that it resumes from.
            may_restart: Whether a new run may take the place of one that has uploaded no checkpoint.
        """
        if isinstance(self.folder, LocalFolder):
            _check_local_folder(self.folder.path, _path_of(run))
        is_used = bool(self.owner.written)
        if is_used and (resumed or self.can_be_resumed or not may_restart):
            self._check_is_this_runs(run, run_id, resumed)
        file = None if is_used else layout.weights_among(self.names)
        if file:
            raise UsageError(f"the mirror holds a model, as {self.folder}/{file} shows. Choose another --mirror.")

        # A new mirror must have none of the names. Later, the user's files may lie beside a checkpoint's.
        written_there = [MANIFEST_FILE, *resumed["files"]] if is_used and resumed else None
        needed = {*RUN_FILES, FINAL, BEST, *run.checkpoints(), *filter(layout.is_step, self.names)}
        needed -= {name for move in self.owner.moves for name in (move.source, move.target)}
        for name in sorted(needed.intersection(self.names)):
            if is_used and layout.is_damaged_step(self.folder, name):  # an upload that was cut off
                continue
            file = self.owner.foreign_file(name, written_there)
            if file:
                raise UsageError(f"the mirror holds {file}, which this run did not write. Move it, or {_OTHER_MIRROR}.")

    def _check_is_this_runs(self, run: Owner, run_id: str, resumed: Manifest | None) -> None:
        # Events are only ever appended, so a mirror that merely lags has the start of the run's.
        lags = (run.folder.read(EVENTS_FILE) or b"").startswith(self.events)
        if self.owner.id is None:
            is_this_runs = resumed is not None and lags and self._agrees_with(run, resumed)
        else:
            is_this_runs = self.owner.id == run_id
        if not is_this_runs:
            raise UsageError(
                f"the mirror {self.folder} already holds a run, and not this one: see "
                f"{self.folder}/{max(self.found, default=EVENTS_FILE)}. To continue that run, give --resume auto and "
                f"an empty --out_dir. Otherwise {_OTHER_MIRROR}."
            )
        if not lags:
            raise UsageError(
                f"the run in the mirror {self.folder} has been continued from another folder than {run.folder}. "
                f"To go on from there, give --resume true and an empty --out_dir. Otherwise {_OTHER_MIRROR}."
            )

    def _agrees_with(self, run: Owner, resumed: Manifest) -> bool:
        """Two runs that started in the same second have the same first events, but not the same checkpoints."""
        steps = filter(layout.is_step, self.found)
        if any(run.manifest(name) not in (None, self.found[name]) for name in steps):
            return False
        return all(layout.same_run(resumed, manifest) for manifest in self.found.values())

    def claim(self, run: Owner) -> None:
        """From here on, its record says what it holds."""
        assert run.id
        self.owner.written |= dict.fromkeys(RUN_FILES, ANY_CONTENT)
        self.owner.claim("mirror", run.id)
        stored = self.owner.checkpoints()
        self.owner.written = {name: mark for name, mark in self.owner.written.items() if name in (*stored, *RUN_FILES)}
        for name, manifest in stored.items():
            if manifest == run.manifest(name) and self._is_damaged(name, run):
                self.owner.set_aside(name)

    def _is_damaged(self, name: str, run: Owner) -> bool:
        """Whether a file is missing or has another size, and the run has it as it was written."""
        manifest = run.manifest(name)
        ours, theirs = run.folder.sizes(name), self.folder.sizes(name)
        assert manifest
        differing = [file for file in manifest["files"] if file in ours and ours[file] != theirs.get(file)]
        return any(files.sha256(_path_of(run) / name / file) == manifest["files"][file] for file in differing)

    def update(self, run: Owner, keep: int | None, kept_steps: set[int], is_hurried: Callable[[], bool]) -> None:
        """Uploads what the mirror lacks, and then prunes it as the run prunes itself.

        Steps before the newest are left out for as long as it `is_hurried`.
        """
        self.owner.finish_moves()
        local = run.checkpoints()
        files.sync(_path_of(run) / EVENTS_FILE)  # the run must never have fewer events than its mirror
        for name in RUN_FILES:
            self.owner.write(name, (_path_of(run) / name).read_bytes())
        self._set_aside_superseded(run, local)
        needed, older = _in_order_of_need(local)
        for name in needed:
            self._upload(run, name, local[name])
        for name in older:
            if not is_hurried():
                self._upload(run, name, local[name])

        if keep:
            for name in layout.steps_newest_first(self.owner.written)[keep:]:
                if layout.step_named(name) not in kept_steps:
                    self.owner.delete(name)
        self.owner.empty_trash()

    def check_is_complete(self, run: Owner) -> None:
        """Asks the store itself, after the last update."""
        stored, local = self.owner.checkpoints(), run.checkpoints()
        for name in _in_order_of_need(local)[0]:
            if local[name] not in stored.values():
                raise RunError(f"{self.folder}/{name} is missing.")
            if stored.get(name) == local[name] and self._is_damaged(name, run):
                raise RunError(f"{self.folder}/{name} is damaged.")

    def _set_aside_superseded(self, run: Owner, local: dict[str, Manifest]) -> None:
        """A restore must not take up a line of training that the run has left."""
        discarded = (read_manifest(run.folder, f"{DISCARDED}/{name}") for name in run.folder.list(DISCARDED))
        left = {manifest["checksum"] for manifest in discarded if manifest}
        left -= {manifest["checksum"] for manifest in local.values()}
        newest = max((layout.step_in(local[name]) for name in local if not layout.is_base(name)), default=0)
        for name, checksum in list(self.owner.written.items()):
            if checksum in left or (layout.is_step(name) and layout.step_named(name) > newest):
                self.owner.set_aside(name)

    def _upload(self, run: Owner, name: str, manifest: Manifest) -> None:
        written = self.owner.written
        target = name
        keep_old_as = None
        if layout.is_earlier_final(name):
            if manifest["checksum"] in (written[each] for each in written if layout.is_earlier_final(each)):
                return
            target = layout.earlier_final_name(self.owner, layout.step_in(manifest))
        elif manifest["checksum"] == written.get(name):
            return
        else:
            old = self.owner.manifest(FINAL) if name == FINAL else None
            if old:
                keep_old_as = layout.earlier_final_name(self.owner, layout.step_in(old))
            elif layout.is_damaged_step(self.folder, name):
                self.owner.set_aside(name)

        # Links keep its files if the run replaces or prunes it during the upload.
        with tempfile.TemporaryDirectory(STAGING_SUFFIX, ".upload-", _path_of(run)) as snapshot:
            try:
                for file in run.own_files(name):
                    files.link_or_copy(_path_of(run) / name / file, Path(snapshot, file))
            except FileNotFoundError:
                return
            # If it has changed since it was listed, the save that changed it asks for another update.
            if layout.manifest_of(Path(snapshot)) == run.manifest(name) == manifest:
                self.owner.upload(Path(snapshot), target, keep_old_as)


def _check_local_folder(mirror: Path, run: Path) -> None:
    if mirror.exists() and not mirror.is_dir():
        raise UsageError(f"the mirror {mirror} is a file. Name a folder.", "mirror")
    if mirror.resolve().is_relative_to(run.resolve()):
        inside = mirror.resolve().relative_to(run.resolve()).parts
        if not inside or layout.is_taken(inside[0]) or inside[0] == BEST:
            raise UsageError(f"the mirror {mirror} is a folder of the run itself. Choose another --mirror.", "mirror")


def _in_order_of_need(local: dict[str, Manifest]) -> tuple[list[str], list[str]]:
    """The checkpoints that must be mirrored, and the older steps."""
    steps = layout.steps_newest_first(local)
    bases = list(filter(layout.is_base, local))
    others = sorted(local.keys() - {*steps, *bases})  # a new final/ comes first, and moves the last one to its place
    return [*bases, *steps[:1], *others], steps[1:]


def _path_of(run: Owner) -> Path:
    assert isinstance(run.folder, LocalFolder)
    return run.folder.path
