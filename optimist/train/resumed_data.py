"""Compares a resumed run's data with its checkpoint's, and tells an edit of the files from a corrected reading."""

from dataclasses import dataclass, replace
from typing import Any

from args import RunArgs
from optimist.checkpoint.format import Checkpoint
from optimist.checkpoint.resume import saved_arguments
from optimist.checkpoint.run_dir import RunDirectory
from optimist.config.sources import public_options
from optimist.data.sources import READING_VERSION
from optimist.data.training_data import TrainingData
from optimist.interfaces import TrainState
from optimist.migrations import checkpoint as migration
from optimist.planning.data_history import DataHistory

_SELECT_SAMPLES = ("split", "split_by", "shuffle", "columns", "mask_prompt", "text_column")


@dataclass(frozen=True)
class ResumedData:
    """The defaults are those of a new run.

    Attributes:
        is_same_corpus: Whether the run may go on with it.
        is_corrected: Whether its samples differ, because this version reads the same files in another way.
        has_new_mixture: Whether it is a branch with other corpora or weights, in which each corpus goes on.
        earlier_length: The checkpoint's sample length, if this is a branch with another.
        history: Of the checkpoint's corpora.
    """

    is_same_corpus: bool = False
    is_corrected: bool = False
    has_new_mixture: bool = False
    earlier_length: int | None = None
    history: DataHistory = DataHistory()  # noqa: RUF009


def compare_data(run_dir: RunDirectory, args: RunArgs, data: TrainingData, corpus: str) -> ResumedData:
    checkpoint = run_dir.checkpoint
    if checkpoint is None:
        return ResumedData()
    found = _compare_samples(checkpoint, args, data, corpus)
    manifest, saved = checkpoint.manifest, saved_arguments(checkpoint)["data"]
    length = manifest["identity"].get("train.max_seq_length")
    if not (keeps_history(args, data) and length):
        return found
    history = DataHistory.from_dict(manifest.get("data_history") or migration.data_history(manifest, saved))
    if not run_dir.is_branch:
        return replace(found, history=history)
    may_mix = saved["shuffle"] == args.data.shuffle and not history.edited(data.corpus_fingerprints)
    earlier_length = None if length == data.max_seq_length else length
    return replace(
        found, has_new_mixture=may_mix and not found.is_same_corpus, earlier_length=earlier_length, history=history
    )


def keeps_history(args: RunArgs, data: TrainingData) -> bool:
    return bool(data.corpus_fingerprints) and not args.has_data_per_rank()


def starting_history(resumed: ResumedData, args: RunArgs, data: TrainingData, state: TrainState) -> DataHistory:
    """Without its planned stages. It is empty for a run that keeps none."""
    if not keeps_history(args, data):
        return DataHistory()
    history = resumed.history if state.data_position else DataHistory()
    history = history.with_corpora(data.corpus_fingerprints, resumed.is_same_corpus)
    return history.at_new_length(state.data_position, resumed.earlier_length) if resumed.earlier_length else history


def _compare_samples(checkpoint: Checkpoint, args: RunArgs, data: TrainingData, corpus: str) -> ResumedData:
    manifest = checkpoint.manifest
    if manifest["identity"]["corpus"] == corpus or migration.has_same_samples(manifest, args, data):
        return ResumedData(is_same_corpus=True)
    if migration.reading_version(manifest) >= READING_VERSION or not data.files_fingerprint:
        return ResumedData()

    # Without a hash of the files, all that can be compared is their paths.
    saved_options = saved_arguments(checkpoint)
    saved, now = saved_options["data"], public_options(args)["data"]
    has_same_files = manifest.get("data_files", saved["path"]) in (data.files_fingerprint, now["path"])
    has_same_options = all(saved.get(option, now.get(option)) == now.get(option) for option in _SELECT_SAMPLES)
    has_same_length = saved_options["train"]["max_seq_length"] == args.train.max_seq_length
    is_corrected = has_same_files and has_same_options and has_same_length
    return ResumedData(is_same_corpus=is_corrected, is_corrected=is_corrected)


def manifest_keys(data: TrainingData, history: DataHistory, position: int) -> dict[str, Any]:
    keys: dict[str, Any] = {"file_rules": READING_VERSION, "data_files": data.files_fingerprint}
    return keys | ({"data_history": history.to_dict(position)} if history.stages else {})
