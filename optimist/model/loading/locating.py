"""Finds the files of any model that a user may name: a folder, a run, or a name on the Hub."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from args import FinetuneArgs, RunArgs, UsageError
from optimist.causal_lm import WEIGHTS_FILE
from optimist.checkpoint.format import Checkpoint, DamagedCheckpointError
from optimist.checkpoint.sharded import is_sharded
from optimist.model.adapters.lora import ADAPTER_FILE, PEFT_CONFIG_FILE
from optimist.model.loading.backends import LoadOptions, has_spec
from optimist.model.loading.state_dict import ADAPTER_WEIGHTS_FILE
from optimist.storage import hub, layout
from optimist.storage.ownership import MANIFEST_FILE
from optimist.storage.publishing import BASE_FOLDER
from optimist.utils import console, files
from optimist.utils.refusals import refuse_new_run

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "prompt*.yaml", "model_*.yaml")


def locate_files(name: str, option: str, options: LoadOptions) -> Path:
    """The folder with a model's config and tokenizer. No weights are downloaded."""
    patterns = [*_SMALL_FILES, "*.py"] if options.trust_remote_code else _SMALL_FILES
    folder = hub.locate(name, patterns, option, is_enough=_describes_a_model)
    for candidate in (folder, folder / "final"):
        if has_own_weights(candidate):
            _check_is_latest(candidate, folder, option)
            return candidate
    if steps := sorted(folder.glob(f"step-*/{MANIFEST_FILE}")):
        raise UsageError(f"{option}: the run in {name} has not finished. Its newest checkpoint is {steps[-1].parent}.")
    if not _describes_a_model(folder):
        raise UsageError(f"{option}: {name} holds neither {WEIGHTS_FILE} nor a config.json of transformers.")
    return folder


def starting_name(args: RunArgs) -> tuple[str, str]:
    """The name of a run's starting weights, with any revision, and the option that gave it."""
    option = "checkpoint_dir" if isinstance(args, FinetuneArgs) else "initial_checkpoint_dir"
    return hub.with_revision(args.starting_weights() or "", args.revision), option


def pinned(name: str, options: LoadOptions) -> str:
    """A name for the same files from any working directory, and after a branch on the Hub has moved."""
    with console.muted():
        return hub.pinned_name(name, locate_files(name, "checkpoint", options))


def label_of(name: str) -> str:
    return Path(hub.absolute_name(hub.split_revision(name)[0])).name


def is_peft_adapter(folder: Path) -> bool:
    """Also true of its converted form, which a run trains further. A run's own adapter is merged instead."""
    return (folder / PEFT_CONFIG_FILE).exists()


def peft_base(folder: Path) -> str:
    """The name of the model that a PEFT adapter was trained on."""
    settings = files.read_json(folder / PEFT_CONFIG_FILE)
    name = settings.get("base_model_name_or_path")
    if not isinstance(name, str):
        raise UsageError(f"{folder / PEFT_CONFIG_FILE} names no base model. Set its base_model_name_or_path.")
    if Path(name).name == BASE_FOLDER and (folder / BASE_FOLDER).is_dir():  # it was exported with its base
        return str(folder / BASE_FOLDER)
    return name if Path(name).is_dir() else hub.with_revision(name, settings.get("revision"))


def has_own_weights(folder: Path) -> bool:
    return any((folder / file).is_file() for file in (WEIGHTS_FILE, ADAPTER_FILE)) or is_sharded(folder)


def download_weights(name: str, folder: Path, option: str, patterns: Sequence[str]) -> tuple[Path, list[Path]]:
    """The files of the first format that the model has."""
    for pattern in patterns:
        if not weight_files(folder, patterns):
            folder = hub.locate(hub.pinned_name(name, folder), [pattern], option)
    paths = weight_files(folder, patterns)
    if not paths:
        raise UsageError(f"{option}: {name} lacks its weights, or some of them: {' or '.join(patterns)}.")
    return folder, paths


def _describes_a_model(folder: Path) -> bool:
    return has_spec(folder) or (folder / "config.json").exists() or is_peft_adapter(folder)


def weight_files(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """All the weight files, or none if any is missing."""
    for pattern in patterns:
        index = folder / f"{pattern.replace('*', '')}.index.json"
        paths = list(folder.glob(pattern.replace("*", "")))
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            names = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
            paths = paths or sorted({folder / Path(name).name for name in names})
        if paths and all(path.exists() for path in paths):
            return paths
    return []


def _check_is_latest(chosen: Path, run: Path, option: str) -> None:
    """A run that a release has finished, extended and then stopped still has its old final/."""
    steps = sorted(run.glob(f"step-*/{MANIFEST_FILE}"))
    step = layout.manifest_of(chosen).get("progress", {}).get("step")
    if steps and isinstance(step, int) and steps[-1].parent.name > layout.step_name(step):
        refuse_new_run(
            f"{option}: the run in {run} finished at step {step:,}, went on, and stopped. Name one of its models:",
            {"The finished one": str(chosen), "The newest": str(steps[-1].parent)},
        )


def verify_weights(folder: Path, option: str) -> None:
    """Only the weights are checked: a user may amend the other files, or remove the optimizer's state."""

    def is_weights(name: str) -> bool:
        is_shard = name.endswith(".distcp") and not any(folder.glob(f"{WEIGHTS_FILE}*"))
        return is_shard or name in (WEIGHTS_FILE, ADAPTER_WEIGHTS_FILE)

    try:
        if (folder / MANIFEST_FILE).exists():
            Checkpoint.open(folder, is_weights)
    except DamagedCheckpointError as error:
        raise UsageError(f"{option}: {folder} is damaged: {error}.") from error
