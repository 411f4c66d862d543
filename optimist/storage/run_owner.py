"""What in a run directory is the run's own, which run it is, and what would be in a run's way."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from args import UsageError
from optimist.storage import layout
from optimist.storage.folders import LocalFolder
from optimist.storage.layout import CONFIG_FILE, EVENTS_FILE, FINAL, METRICS_FILE, PLOT_FILE, PROVENANCE_FILE
from optimist.storage.ownership import ANY_CONTENT, DISCARDED, MANIFEST_FILE, Owner, new_id, read_manifest

LOGS = (CONFIG_FILE, EVENTS_FILE, METRICS_FILE, PROVENANCE_FILE)


def open_owner(path: Path) -> Owner:
    """The record of a locked run directory. A run that has none is recognized by its content."""
    owner = Owner(LocalFolder(path))
    if owner.kind == "study":
        raise UsageError(f"{path} holds a study. Choose another --out_dir.", "out_dir")
    if owner.kind == "mirror" and owner.path == str(path.resolve()):
        raise UsageError(f"{path} is a mirror. To go on from it, give --mirror {path} and an empty --out_dir.")
    owner.cancel_pruning()
    owner.finish_moves()
    present = owner.folder.list()
    gone = [name for name, mark in owner.written.items() if mark != ANY_CONTENT and not os.path.lexists(path / name)]
    owner.written = {name: mark for name, mark in owner.written.items() if name not in gone}
    if owner.id is None:
        _adopt_a_run(owner, path)
    for name in present.keys() - owner.checkpoints().keys():
        # The user has put it back from a backup, or the folder was copied while the run saved.
        manifest = read_manifest(owner.folder, name) if layout.is_step(name) or name == FINAL else None
        if manifest and owner.id and manifest.get("run") == owner.id:
            owner.written[name] = manifest["checksum"]
    file = None if owner.written else layout.weights_among(present)
    if file:
        raise UsageError(f"{path} holds a model, as {path / file} shows. Choose another --out_dir.", "out_dir")
    return owner


def _adopt_a_run(owner: Owner, path: Path) -> None:
    manifests = {name: manifest for name in owner.folder.list() if (manifest := read_manifest(owner.folder, name))}
    resumable = [manifests[name] for name in sorted(manifests) if layout.is_step(name) or name == FINAL]
    for name, manifest in manifests.items():
        if resumable and (layout.is_base(name) or layout.same_run(manifest, resumable[-1])):
            owner.written[name] = manifest["checksum"]
    newest = max(resumable, key=layout.step_in, default={})
    if "run" in newest:  # its record has been lost, or only some of its files were copied
        owner.kind = "run"
        owner.id = newest["run"]
        owner.path = newest["launch"]["run_directory"]
    if layout.has_events_of_a_run(path):
        owner.written |= dict.fromkeys(LOGS, ANY_CONTENT)
        owner.adopt_file(PLOT_FILE)
        owner.adopt_file(layout.COMPLETIONS_FILE)
        owner.adopt_file(layout.WANDB_ID_FILE)
    elif resumable and (owner.folder.read(CONFIG_FILE) or b"").startswith(b"format_version: "):
        owner.written[CONFIG_FILE] = ANY_CONTENT  # the user has kept only some of the run's files
        if "samples" in layout.first_record(path / METRICS_FILE):
            owner.written[METRICS_FILE] = ANY_CONTENT
        if "packages" in layout.first_record(path / PROVENANCE_FILE):
            owner.written[PROVENANCE_FILE] = ANY_CONTENT


def is_copy(owner: Owner) -> bool:
    """Whether the run is still where the record last saw it, and that is not here. If it is gone, this is a move."""
    assert isinstance(owner.folder, LocalFolder)
    if owner.kind != "run" or owner.path is None:
        return False
    with suppress(OSError, UsageError):
        earlier = Path(owner.path)
        return not earlier.samefile(owner.folder.path) and Owner(LocalFolder(earlier)).id == owner.id
    return False


def id_for_this_launch(owner: Owner) -> str:
    has_begun = EVENTS_FILE in owner.folder.list() or owner.checkpoints()
    return owner.id if owner.id and has_begun and not is_copy(owner) else new_id()


def claim_log(owner: Owner, name: str) -> None:
    """For a log that only some runs write. Like the others, it stays the run's if it is edited."""
    if file := owner.foreign_file(name):
        raise UsageError(f"the run would overwrite {file}, which it did not write. Move it.")
    owner.written[name] = ANY_CONTENT
    owner.claim("run", str(owner.id))


def check_folders_can_be_made(path: Path, logger_name: str) -> None:
    for name in {DISCARDED, logger_name, *(["tensorboard"] if logger_name == "wandb" else [])} - {"none"}:
        if (path / name).is_file():
            raise UsageError(f"the run needs a folder where the file {path / name} is. Move it.")


def check_nothing_is_in_the_way(
    owner: Owner, step: int | None, checkpoint_files: Iterable[str], names: Iterable[str]
) -> None:
    """Refuses a directory in which the run would overwrite a file that it did not write.

    Args:
        step: That of the run's own checkpoint that it resumes from, if any. Earlier steps are not written again.
        checkpoint_files: Those of that checkpoint. The user's other files may lie beside them.
        names: The checkpoints that it may write, besides steps and final/.
    """
    written_there = None if step is None else [MANIFEST_FILE, *checkpoint_files]
    for name in sorted(owner.folder.list()):
        is_later_step = layout.is_step(name) and (step is None or layout.step_named(name) > step)
        if is_later_step and step is not None and (owner.manifest(name) or layout.is_damaged_step(owner.folder, name)):
            continue  # it is set aside
        is_needed = is_later_step or name in (*LOGS, PLOT_FILE, FINAL, *names)
        file = owner.foreign_file(name, written_there) if is_needed else None
        if file:
            raise UsageError(
                f"the run would overwrite {file}, which it did not write. Move it, or choose another --out_dir."
            )
