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

_SELECT_SAMPLES = ("split", "split_by", "shuffle", "columns", "mask_prompt", "text_column")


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
    saved_options = saved_arguments(run_dir.checkpoint)
    saved, now = saved_options["data"], public_options(args)["data"]
    has_same_files = manifest.get("data_files", saved["path"]) in (data.files_fingerprint, now["path"])
    has_same_options = all(saved.get(option, now.get(option)) == now.get(option) for option in _SELECT_SAMPLES)
    has_same_length = saved_options["train"]["max_seq_length"] == args.train.max_seq_length
    is_corrected = has_same_files and has_same_options and has_same_length
    return ResumedData(is_same_corpus=is_corrected, is_corrected=is_corrected)


def manifest_keys(data: TrainingData) -> dict[str, Any]:
    return {"file_rules": READING_VERSION, "data_files": data.files_fingerprint}
