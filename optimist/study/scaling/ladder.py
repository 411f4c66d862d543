"""Trains a ladder. Each size has one run at a constant learning rate, with a branched cooldown for each length."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from args import PretrainArgs, UsageError, parse_size
from optimist.callbacks.base import Callback, TrainerView
from optimist.config.access import with_options
from optimist.config.defaults import with_derived
from optimist.config.validate import check_has_data
from optimist.data.pretrain.corpus import load_corpus
from optimist.distributed.topology import count_gpus, find_topology
from optimist.interfaces import Metrics
from optimist.model.loading.for_training import request_model
from optimist.planning.auto import select_kernel
from optimist.planning.resolve import resolve_run
from optimist.planning.schedule import TrainingSchedule
from optimist.planning.size import size_recipe
from optimist.study.design import Study, with_steps
from optimist.study.execution import BRANCH_POINT, execute, train_one
from optimist.study.pool import Pool
from optimist.study.runs import Result, load_result
from optimist.study.scaling.law import why_too_small
from optimist.utils import console

COOLDOWN_SHARE = 0.2  # of each length, with a 1 - sqrt decay (Hägele et al., 2024)
PROBE_STEPS = 7
FEWEST_STEPS = 10
_SHARED_FIELDS = ("model_config.vocab_size", "model_config.block_size")


class Rung(NamedTuple):
    """One recipe at one size. `args` are those of its longest run, and `parameters` leave out the input embeddings."""

    arm: str
    size: str
    parameters: int
    step_tokens: int
    args: PretrainArgs


class Ladder:
    def __init__(self, study: Study) -> None:
        if not (study.sizes and study.tokens_per_parameter):
            raise UsageError(f"{study.title} is not a ladder: it needs `sizes` and `tokens_per_parameter`.")
        if any(arm.tuned_fields for arm in study.arms.values()):
            raise UsageError("tune cannot apply: a ladder runs each recipe as it is. Tune it with `optimist compare`.")
        if study.confirm_path:
            raise UsageError("confirm_path cannot apply: a ladder tunes nothing. Give that corpus as data.path.")
        self.ratios = sorted(study.tokens_per_parameter)
        given = {(arm, size): each.args for size, sized in study.sizes.items() for arm, each in sized.arms.items()}

        # The smallest size chooses the vocabulary and the context, since a larger one's might be all that it holds.
        smallest = min(given.values(), key=lambda args: parse_size(args.size or ""))
        recipe = size_recipe(smallest) if smallest.size else {}
        shared = {option: recipe[option] for option in _SHARED_FIELDS if option in recipe}
        given = {key: with_derived(args, shared) if args.size else args for key, args in given.items()}
        first = with_derived(smallest, recipe)
        check_has_data(first)
        request = request_model(first)
        self.length, self.vocab_size = request.length, request.spec.vocab_size
        corpus = load_corpus(first, self.vocab_size, request.tokenizer_folder)
        if not corpus.validation:
            raise UsageError("a ladder needs validation data. See data.split and data.val_path.")
        corpus.identify_by_digest()
        self.data = corpus.training_data(self.length, None)
        self.accelerator = find_topology(first).accelerator
        self.inputs = [
            corpus.identity(),
            self.data.validation_fingerprint,
            self.accelerator,
            self.ratios,
            COOLDOWN_SHARE,
        ]
        self.validation_samples = first.validation_samples() if first.eval.max_samples else 2048
        console.say(corpus.description)
        self.rungs = [self._rung(arm, size, args) for (arm, size), args in given.items()]
        self._check_size(study.baseline)

    def train(self, runs_dir: Path, workers: int | None, estimate_only: bool) -> list[dict[str, Any]] | None:
        """A row for each recipe, size and length. A run that diverged has no loss."""
        gpus = 0 if self.accelerator == "cpu" else count_gpus()
        with Pool(runs_dir, self.inputs, workers, gpus, functools.partial(_train_rung, self.ratios)) as pool:
            self._estimate(pool)
            if estimate_only:
                return None
            jobs = [(f"{rung.arm} at {rung.size}", rung.args) for rung in self.rungs]
            costs = {repr(rung.args): rung.parameters**2 for rung in self.rungs}
            results = pool.run("The ladder", jobs, lambda args: costs[repr(args)])
        rows = []
        for rung, result in zip(self.rungs, results, strict=True):
            losses, seconds = (dict(result.curves[name]) for name in ("val_loss", "seconds"))
            for ratio, steps in zip(self.ratios, _lengths(rung.args, self.ratios), strict=True):
                row = {"arm": rung.arm, "size": rung.size, "tokens_per_parameter": ratio, "parameters": rung.parameters}
                row |= {"tokens": steps * rung.step_tokens, "loss": losses.get(steps), "seconds": seconds.get(steps)}
                rows.append(row | {"run": result.run, "diverged": None if steps in losses else result.diverged})
        return rows

    def _rung(self, arm: str, size: str, args: PretrainArgs) -> Rung:
        """The batch size and the optimizer's settings are those for the middle of its lengths."""
        middle = math.sqrt(self.ratios[0] * self.ratios[-1])
        if args.starting_weights() or args.train.batch_ramp:
            raise UsageError("a ladder trains new models at a fixed batch size. Leave out the checkpoint and the ramp.")
        if args.size:
            args = with_derived(args, size_recipe(args, tokens=round(middle * parse_size(args.size))))
        request = request_model(args)
        if (request.length, request.spec.vocab_size) != (self.length, self.vocab_size):
            raise UsageError(f"the size {size} has another context or vocabulary. Set them for all, under `base`.")
        model = request.build(self.length, self.data.needed_vocabulary(self.vocab_size), {})
        roles = model.parameter_roles()
        parameters = sum(param.numel() for name, param in model.named_parameters() if roles[name] != "embeddings")
        step_tokens = args.train.global_batch_size * self.length
        steps = max(1, round(middle * parameters / step_tokens))

        def schedule_of(args: PretrainArgs) -> TrainingSchedule:
            return TrainingSchedule(args.train, args.optim, self.length, None)

        args = resolve_run(with_steps(args, steps), model, schedule_of).args
        settled = {
            **{
                "size": None,
                "derive_defaults": False,
                "devices": 1,
                "logger_name": "none",
                "train.keep_checkpoints": 2,
            },
            "kernel": select_kernel(args, self.accelerator, args.precision or "32-true", saved=None),
            **{"optim.schedule": "constant", "optim.decay_fraction": None, "optim.decay_power": None},
            **{"train.lr_decay_steps": None, "train.lr_decay_samples": None, "train.log_interval": 1},
            "train.lr_warmup_steps": schedule_of(args).warmup_steps,
            **{"eval.max_samples": self.validation_samples, "eval.interval": None, "eval.max_new_tokens": 0},
        }
        args = with_steps(with_options(args, settled), max(1, round(self.ratios[-1] * parameters / step_tokens)))
        shortest = _lengths(args, self.ratios)[0]
        if shortest < FEWEST_STEPS or _branch_point(shortest) <= (args.train.lr_warmup_steps or 0):
            raise UsageError(
                f"the shortest run of the size {size} has {shortest} steps, too few for its warmup and a cooldown. "
                "Raise tokens_per_parameter, or lower train.global_batch_size."
            )
        return Rung(arm, size, parameters, step_tokens, args)

    def _check_size(self, baseline: str) -> None:
        sizes = np.repeat([rung.parameters for rung in self.rungs if rung.arm == baseline], len(self.ratios))
        if problem := why_too_small(sizes, sizes * np.resize(self.ratios, len(sizes))):
            raise UsageError(f"the ladder is too small to support a fit: {problem}.")
        needed, tokens = (
            max(rung.parameters for rung in self.rungs) * self.ratios[-1],
            len(self.data.train) * self.length,
        )
        if needed > 4 * tokens:  # up to there, repeats are nearly as good as new tokens (Muennighoff et al., 2023)
            raise UsageError(
                f"the longest run takes {console.count(round(needed))} tokens, and the data has "
                f"{console.count(tokens)}. The law does not hold beyond four epochs. Give more data, or shorten the "
                "ladder."
            )

    def _estimate(self, pool: Pool) -> None:
        short = {"train.lr_warmup_steps": 0, "eval.max_samples": 1}
        probes = [
            (f"{rung.arm} at {rung.size}", with_steps(with_options(rung.args, short), PROBE_STEPS))
            for rung in self.rungs
        ]
        seconds, flops = [], 0
        for rung, result in zip(self.rungs, pool.run("Timing each size", probes, lambda _: 1), strict=True):
            lengths = _lengths(rung.args, self.ratios)
            steps = _branch_point(lengths[-1]) + sum(each - _branch_point(each) for each in lengths)
            seconds.append(steps * result.median_step_seconds)
            flops += 6 * rung.parameters * steps * rung.step_tokens
        time = tqdm.format_interval(max(*seconds, math.fsum(seconds) / pool.workers))
        console.say(
            f"Estimate: {console.plural(len(seconds), 'run')} with {len(self.ratios)} cooldowns each, "
            f"{flops:.2g} FLOPs, or {time} on {console.plural(pool.workers, 'worker')}, not counting validation."
        )


def _lengths(args: PretrainArgs, ratios: Sequence[float]) -> list[int]:
    return [round((args.train.max_steps or 0) * ratio / ratios[-1]) for ratio in ratios]


def _branch_point(steps: int) -> int:
    return steps - max(1, round(COOLDOWN_SHARE * steps))


class _SaveBranchPoints(Callback):
    def __init__(self, steps: set[int]) -> None:
        self.steps = steps

    def on_step_end(self, trainer: TrainerView, metrics: Metrics) -> None:
        if trainer.state.step in self.steps:
            trainer.request_checkpoint(f"{BRANCH_POINT}{trainer.state.step}")


def _train_rung(ratios: Sequence[float], args: PretrainArgs, run_dir: Path) -> Result:
    """Its curves have a point for each length: the loss after its cooldown, and the seconds of its own steps."""
    if args.train.max_steps == PROBE_STEPS:
        return train_one(args, run_dir)
    lengths = _lengths(args, ratios)
    points = set(map(_branch_point, lengths))
    stable = with_options(with_steps(args, max(points)), {"eval.final_validation": False})
    trunk = train_one(stable, run_dir, [_SaveBranchPoints(points)])
    curves: dict[str, list[tuple[int, float]]] = {"val_loss": [], "seconds": []}
    diverged = trunk.diverged
    for steps in lengths:
        start = _branch_point(steps)
        if (source := run_dir / f"{BRANCH_POINT}{start}").exists():
            cooldown = {"resume": str(source), "optim.cooldown_steps": steps - start, "optim.cooldown_shape": "sqrt"}
            branch = run_dir.with_name(f"{run_dir.name}-{steps}")
            execute(with_options(args, cooldown), branch)
            result = load_result(branch)
            assert result is not None
            diverged = diverged or result.diverged
            if result.loss is not None:
                curves["val_loss"].append((steps, result.loss))
                curves["seconds"].append((steps, trunk.seconds * start / trunk.steps + result.seconds))
    loss = dict(curves["val_loss"]).get(lengths[-1])
    return dataclasses.replace(trunk, loss=loss, diverged=diverged, curves=trunk.curves | curves)
