"""The commands as functions. `import optimist` exposes them, with the recipes and the interfaces.

Each imports torch only when it needs it, so that argument errors are instant.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from args import FinetuneArgs, PretrainArgs, UsageError
from optimist.config import sources
from optimist.config.defaults import with_derived
from optimist.config.options import BACKENDS, PRECISIONS
from optimist.config.parse import read_overrides
from optimist.config.resolve import resolve
from optimist.config.schema import FINETUNE, PRETRAIN
from optimist.config.validate import validate_args
from optimist.data.run_files import check_paths_exist
from optimist.distributed.topology import GPUS
from optimist.storage import hub
from optimist.study.spec import read_study
from optimist.utils.process import preserve_process_state

if TYPE_CHECKING:
    from optimist.data.pretrain.corpus import Corpus
    from optimist.inference.model import TrainedModel
    from optimist.planning.forecast import Forecast

StrPath = str | os.PathLike[str]
Overrides = Mapping[str, Any] | None
STUDIES_FOLDER = Path("out/studies")


@overload
def load_config(recipe: Literal["pretrain"], *configs: StrPath, overrides: Overrides = None) -> PretrainArgs: ...
@overload
def load_config(recipe: Literal["finetune"], *configs: StrPath, overrides: Overrides = None) -> FinetuneArgs: ...
def load_config(recipe: str, *configs: StrPath, overrides: Overrides = None) -> Any:
    """The arguments that the command line would give: the recipe's defaults, then each config, then the overrides.

    Args:
        recipe: "pretrain" or "finetune".
        configs: YAML files or names of presets.
        overrides: Values by option, as in `{"train.max_steps": 100}`. Mappings may be nested. They count as flags.
    """
    if recipe not in ("pretrain", "finetune"):
        raise UsageError(f"the recipe is {recipe!r}, but must be pretrain or finetune. Configs come after it.")
    if any(isinstance(config, Mapping) for config in configs):
        raise UsageError("a config is a file or a preset's name. Pass a mapping as overrides=.")
    settings = [*(sources.read_config(os.fspath(config)) for config in configs), read_overrides(overrides or {})]
    return resolve(settings, schema=FINETUNE if recipe == "finetune" else PRETRAIN)


def load(
    checkpoint: StrPath,
    *,
    tokenizer_dir: StrPath | None = None,
    base: StrPath | None = None,
    model_name: str | None = None,
    model_backend: Literal["auto", "native", "transformers"] = "auto",
    model_factory: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    precision: str | None = None,
) -> TrainedModel:
    """Opens a model to generate with, evaluate or export.

    Args:
        checkpoint: A run or one of its checkpoints, a litgpt, Hugging Face or PEFT folder, or a Hugging Face name.
        tokenizer_dir: A folder or Hugging Face name. By default the checkpoint's tokenizer.
        base: Where an adapter's base model is now, if it has moved.
        model_name: litgpt's name for a Hugging Face model's architecture, if transformers does not know it.
        model_backend: By default a checkpoint's own, and for a Hugging Face model as in a run.
        model_factory: The function that the checkpoint's run was given, as file.py:name.
        revision: A branch, tag or commit on Hugging Face.
        trust_remote_code: Runs the Python code that comes with the model.
        precision: As a run's. By default 32-true, or bf16-true for a model that needs that to fit its GPU.
    """
    if precision not in (None, *PRECISIONS):
        raise UsageError(f"precision is {precision!r}, but must be {' or '.join(PRECISIONS)}.", "precision")
    if model_backend not in BACKENDS:
        raise UsageError(f"model_backend is {model_backend!r}, but must be {' or '.join(BACKENDS)}.", "model_backend")
    name = hub.with_revision(os.fspath(checkpoint), revision)
    from optimist.inference.model import TrainedModel
    from optimist.model.loading.backends import LoadOptions

    tokenizer, moved_base = (None if path is None else os.fspath(path) for path in (tokenizer_dir, base))
    with preserve_process_state():
        options = LoadOptions(model_backend, None, trust_remote_code, model_factory)
        return TrainedModel(name, tokenizer, moved_base, model_name, options, precision)


def plan(
    args: PretrainArgs | FinetuneArgs,
    *,
    gpu: str = "h100",
    mfu: float = 0.4,
    corpus_tokens: float | None = None,
    at: Sequence[int] = (),
    gpu_memory: float | None = None,
    simulate: bool = False,
    layouts: bool = False,
    network_gbps: float = 400,
) -> Forecast:
    """What a run would be, without data or a GPU. The keywords are the options of `optimist plan`."""
    if gpu not in GPUS or not 0 < mfu <= 1 or min([1, *at, corpus_tokens or 1, gpu_memory or 1]) < 1:
        raise UsageError(
            f"gpu must be one of {', '.join(GPUS)}; mfu in (0, 1]; corpus_tokens, at and gpu_memory from 1."
        )
    if not network_gbps > 0:
        raise UsageError("network_gbps must be above 0.")
    args = validate_args(args, "finetune" if isinstance(args, FinetuneArgs) else "pretrain")
    from optimist.planning.forecast import forecast, with_layouts

    with preserve_process_state():
        result = forecast(args, gpu, mfu, int(corpus_tokens) if corpus_tokens else None, list(at), gpu_memory)
        if simulate:
            from optimist.train.simulation import with_simulation

            result = with_simulation(result)
        return with_layouts(result, gpu, mfu, network_gbps) if layouts else result


def prepare(args: PretrainArgs) -> Corpus:
    """Tokenizes a corpus ahead of a run, into the cache that the run will use."""
    args = validate_args(args, "pretrain")
    check_paths_exist(args.data, args.eval.part)
    from optimist.data.pretrain.corpus import load_corpus

    if args.tokenizer_dir is not None:
        return load_corpus(args, None, None)
    from optimist.model.loading.for_training import request_model
    from optimist.planning.size import size_recipe
    from optimist.planning.time_budget import is_chosen

    with preserve_process_state():  # the model decides the tokenizer
        if args.size == "auto" and not is_chosen(args):
            raise UsageError("with size auto the tokenizer depends on the run's timings. Give --tokenizer_dir.")
        if args.size and args.size != "auto":
            args = with_derived(args, size_recipe(args))
        request = request_model(args, with_weights=False)
        return load_corpus(args, request.spec.vocab_size, request.tokenizer_folder)


def compare(
    *configs: StrPath,
    overrides: Overrides = None,
    out_dir: StrPath | None = None,
    runs_dir: StrPath | None = None,
    workers: int | None = None,
    estimate: bool = False,
) -> dict[str, Any] | None:
    """Runs a study, writes its report, and returns the content of results.json, or None with `estimate`.

    `overrides` sets fields of the study, or options of every run. The other keywords are the options of
    `optimist compare`. Its workers import the calling script, so call it under `if __name__ == "__main__"`.
    """
    if not configs or (workers is not None and workers < 1):
        raise UsageError("compare needs a study's file or preset, and at least one worker.")
    folders = (None if folder is None else Path(folder) for folder in (out_dir, runs_dir))
    names, flags = [os.fspath(config) for config in configs], read_overrides(overrides or {})
    return run_study(names, flags, next(folders), next(folders), workers, estimate)


def scaling(
    *configs: StrPath,
    fit: StrPath | None = None,
    overrides: Overrides = None,
    flops: float | None = None,
    out_dir: StrPath | None = None,
    runs_dir: StrPath | None = None,
    workers: int | None = None,
    estimate: bool = False,
) -> dict[str, Any] | None:
    """Trains a ladder, or reads the table `fit`, and fits a scaling law. Returns the content of scaling.json.

    The keywords are the options of `optimist scaling`. Call it as you would `compare`.
    """
    table, folder, runs = (None if path is None else Path(path) for path in (fit, out_dir, runs_dir))
    names, flags = [os.fspath(config) for config in configs], read_overrides(overrides or {})
    return run_scaling(names, flags, table, flops, folder, runs, workers, estimate)


def run_scaling(
    configs: list[str],
    flags: list[sources.Setting],
    fit: Path | None,
    flops: float | None,
    out_dir: Path | None,
    runs_dir: Path | None,
    workers: int | None,
    estimate: bool,
) -> dict[str, Any] | None:
    if bool(configs) == bool(fit):
        raise UsageError("scaling needs either --config, a ladder to train, or --fit, a table of runs.")
    if fit and (flags or runs_dir or workers or estimate):
        raise UsageError("--fit trains nothing, so it takes only --flops, --out_dir and --json.")
    if not 6 <= (flops or 6) < 1e40 or (workers is not None and workers < 1):
        raise UsageError("flops must be a budget such as 1e21, and workers at least 1.")
    study = None if fit else read_study(configs, flags)
    from optimist.study.scaling.command import from_study, from_table

    with preserve_process_state():
        if study is None:
            return from_table(Path(str(fit)), out_dir, flops)
        folder = out_dir or STUDIES_FOLDER / Path(configs[-1]).stem
        return from_study(study, folder, runs_dir or (out_dir or STUDIES_FOLDER) / "runs", workers, estimate, flops)


def run_study(
    configs: list[str],
    flags: list[sources.Setting],
    out_dir: Path | None,
    runs_dir: Path | None,
    workers: int | None,
    estimate: bool,
) -> dict[str, Any] | None:
    study = read_study(configs, flags)
    if study.tokens_per_parameter:
        raise UsageError(f"{configs[-1]} has tokens_per_parameter, so it is a ladder. Run it with `optimist scaling`.")
    check_paths_exist(study.arms[study.baseline].args.data)
    from optimist.study.compare import compare as compare_arms

    runs_dir = runs_dir or (out_dir or STUDIES_FOLDER) / "runs"
    with preserve_process_state():
        folder = out_dir or STUDIES_FOLDER / Path(configs[-1]).stem
        return compare_arms(study, folder, runs_dir, workers, estimate, may_rename=out_dir is None)


def average(
    *checkpoints: StrPath, out_dir: StrPath, model_factory: str | None = None, trust_remote_code: bool = False
) -> Path:
    """Writes the mean of some checkpoints' weights to `out_dir`, as a model that `load` and every command take."""
    if len(checkpoints) < 2:
        raise UsageError("average needs at least two checkpoints, such as out/run/step-*.")
    from optimist.export.average import average_checkpoints
    from optimist.model.loading.backends import LoadOptions

    target = Path(out_dir).expanduser()
    with preserve_process_state():
        options = LoadOptions(trust_remote_code=trust_remote_code, factory=model_factory)
        average_checkpoints([os.fspath(each) for each in checkpoints], target, options)
    return target


def presets() -> dict[str, str]:
    """Each preset's name, and a line about it."""
    return {name: sources.summary(path) for name, path in sources.presets().items()}
