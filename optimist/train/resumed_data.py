"""Compares a resumed run's data with its checkpoint's, and tells an edit of the files from a corrected reading."""

from dataclasses import dataclass
from typing import Any

from args import RunArgs
from optimist.checkpoint.resume import saved_arguments
from optimist.checkpoint.run_dir import RunDirectory
from optimist.config.sources import public_options
from optimist.data.sources import READING_VERSION
from optimist.data.training_data import TrainingData
from optimist.migrations import checkpoint as migration


@dataclass(frozen=True)
class ResumedData:
    """Both are false for a new run.

    Attributes:
        is_same_corpus: Whether the run may go on with it.
        is_corrected: Whether its samples differ, because this version reads the same files in another way.
    """

    is_same_corpus: bool = False
    is_corrected: bool = False


def compare_data(run_dir: RunDirectory, args: RunArgs, data: TrainingData, corpus: str) -> ResumedData:
    if run_dir.checkpoint is None:
        return ResumedData()
    manifest = run_dir.checkpoint.manifest
    if manifest["identity"]["corpus"] == corpus or migration.has_same_samples(manifest, args, data):
        return ResumedData(is_same_corpus=True)
    if migration.reading_version(manifest) >= READING_VERSION or not data.files_fingerprint:
        return ResumedData()

    # Without a hash of the files, all that can be compared is their paths.
    saved, now = saved_arguments(run_dir.checkpoint)["data"], public_options(args)["data"]
    has_same_files = manifest.get("data_files", saved["path"]) in (data.files_fingerprint, now["path"])
    has_same_order = all(saved[option] == now[option] for option in ("split", "shuffle"))
    is_corrected = has_same_files and has_same_order
    return ResumedData(is_same_corpus=is_corrected, is_corrected=is_corrected)


def manifest_keys(data: TrainingData) -> dict[str, Any]:
    return {"file_rules": READING_VERSION, "data_files": data.files_fingerprint}
