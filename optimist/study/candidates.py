"""Turns a study's arms into candidates: each arm at the baseline's steps, and at its gradient evaluations."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from args import VALIDATION_BATCHES, PretrainArgs, UsageError
from optimist.causal_lm import CausalLM
from optimist.config.access import with_options
from optimist.config.defaults import Derived, with_derived
from optimist.config.validate import check_has_data
from optimist.data.pretrain.corpus import load_corpus
from optimist.data.run_files import find_run_files, held_out_files
from optimist.data.splits import find_splits
from optimist.data.tokenizer import DEFAULT_VOCAB_SIZE
from optimist.distributed.topology import find_topology
from optimist.model.loading.for_training import request_model
from optimist.optimizers.groups import divide_parameters
from optimist.planning.auto import select_kernel
from optimist.planning.resolve import resolve_run, without_optimizer
from optimist.planning.schedule import TrainingSchedule
from optimist.planning.size import size_recipe
from optimist.study.design import Arm, Study, rescale_schedule, with_learning_rate, with_steps
from optimist.study.fairness import check_arms, differences, has_hint, is_same_value, starting_value
from optimist.study.runs import Result
from optimist.study.search import Search, Trial
from optimist.utils import console

CURVE_POINTS = 10
LARGEST_FOR_BUILT_IN_DATA = 1e7  # parameters. It has about 3M tokens
DIAGNOSTIC_POINTS = 20
DERIVED = "derived"


@dataclass
class Candidate:
    """An arm at one run length, with its own hyperparameter search."""

    arm: Arm
    args: PretrainArgs
    label: str
    search: Search
    starting_values: dict[str, Any]
    """Of its tuned fields."""
    trials: list[Result] = field(default_factory=list)
    seeds: list[Result] = field(default_factory=list)

    @classmethod
    def from_arm(cls, arm: Arm, args: PretrainArgs, label: str) -> "Candidate":
        start = {key: starting_value(args, key) for key in arm.tuned_fields}
        untried = {key: [v for v in arm.tuned_fields[key] if not is_same_value(key, v, start[key])] for key in start}
        return cls(arm, args, label, Search(untried), start)


class StudyContext:
    """The candidates of a study, and what they share: the data, the sequence length and the held-out samples."""

    def __init__(self, study: Study) -> None:
        study = self.study = _with_each_arm(study, lambda args: size_recipe(args) if args.size else {})
        base = _with_held_out_data(study.arms[study.baseline].args, study)
        request = request_model(base)
        self.length = request.length
        vocab_size = request.spec.vocab_size
        if base.data.path is None:
            model = request.build(self.length, vocab_size or DEFAULT_VOCAB_SIZE, {})
            if model.footprint("cpu").parameters > LARGEST_FOR_BUILT_IN_DATA:
                check_has_data(base)
            study = self.study = with_each_arm(study, {"data.built_in": True})
        corpora = [load_corpus(args, vocab_size, request.tokenizer_folder) for args in (base, self.held_out(base))]
        if not all(corpus.validation for corpus in corpora):
            raise UsageError("a study needs validation and test data. Give data.split three weights, such as 90,5,5.")
        for corpus in corpora:
            corpus.identify_by_digest()
        self.epoch_samples = len(corpora[0].training_samples(self.length))
        self.inputs: Any = [
            [
                [corpus.identity(), [getattr(each, "digest", each.fingerprint) for each in corpus.sources]]
                for corpus in corpora
            ],
            request.fingerprint(),
            find_topology(base).accelerator,
        ]
        console.say(corpora[0].description)
        self._data = corpora[0].training_data(self.length, None)
        self.steps = self.schedule(without_optimizer(base)).total_steps
        study = self.study = check_arms(_with_each_arm(study, self._derive))
        for name, arm in study.arms.items():
            if arm.args.optim.groups:
                self._check_groups(name, arm.args)

        self.eval_samples = base.validation_samples()
        self.at_equal_steps = {name: Candidate.from_arm(arm, self._args(arm), name) for name, arm in study.arms.items()}
        self.at_equal_cost = {name: self._at_equal_cost(candidate) for name, candidate in self.at_equal_steps.items()}

    @property
    def candidates(self) -> list[Candidate]:
        return list({id(c): c for c in (*self.at_equal_steps.values(), *self.at_equal_cost.values())}.values())

    def count_parameters(self) -> int:
        """Of the baseline's model."""
        return sum(param.numel() for param in self._empty_model(self.study.arms[self.study.baseline].args).parameters())

    def differences(self, is_tuned: bool) -> list[dict[str, Any]]:
        """The settings in which the arms differ, at the start or with each arm's best trial."""
        arms = {}
        for name, candidate in self.at_equal_steps.items():
            best = candidate.search.best if is_tuned else None
            tuned = {"optim.learning_rate", "optim.min_lr", *candidate.arm.tuned_fields} if best else set()
            arms[name] = candidate.arm, self._tuned(candidate, best) if best else candidate.args, tuned
        return differences(arms)

    def schedule(self, args: PretrainArgs) -> TrainingSchedule:
        return TrainingSchedule(args.train, args.optim, self.length, self.epoch_samples)

    def cost(self, args: PretrainArgs) -> int:
        """A run's gradient evaluations: the number of samples that go through a backward pass."""
        return self.schedule(args).total_samples * args.optim.passes_per_step()

    def learning_rate(self, candidate: Candidate, trial: Trial) -> float:
        return float(f"{candidate.args.optim.learning_rate * self.study.rate_factor**trial.level:.4g}")

    def trial_args(self, candidate: Candidate, trial: Trial) -> PretrainArgs:
        args = self._tuned(candidate, trial)
        if self.study.hint_quality and not args.log.diagnostics_interval and has_hint(args):
            interval = max(1, self.schedule(args).total_steps // DIAGNOSTIC_POINTS)
            args = with_options(args, {"log.diagnostics_interval": interval})
        return with_options(args, {"eval.interval": None})

    def confirmation_args(self, candidate: Candidate) -> list[PretrainArgs]:
        """The best trial on fresh seeds and held-out data. All arms use the same seeds, so results are paired."""
        args = self.held_out(self._tuned(candidate, candidate.search.best))
        return [with_options(args, {"seed": (args.seed + 1 + index) % 2**32}) for index in range(self.study.seeds)]

    def held_out(self, args: PretrainArgs) -> PretrainArgs:
        return with_options(
            args, {"data.val_path": self.study.test_path} if self.study.test_path else {"eval.part": "test"}
        )

    def _derive(self, args: PretrainArgs) -> dict[str, Derived]:
        """A run's name must cover every value, so none is left for the run to choose."""
        kernel: str = "torch" if args.kernel == "auto" else args.kernel  # as in the studies that have been stored
        if any(arm.args.derive_defaults for arm in self.study.arms.values()):  # all alike, so that times compare
            kernel = select_kernel(args, find_topology(args).accelerator, args.precision or "32-true", saved=None)
        plan = resolve_run(args, self._empty_model(args), lambda args: self.schedule(with_steps(args, self.steps)))
        batches = plan.args.eval.max_iters or VALIDATION_BATCHES
        settled = {"kernel": kernel, "size": None, "derive_defaults": False, "eval.max_iters": batches}
        return {**plan.derived, **{option: Derived(value, "") for option, value in settled.items()}}

    def _empty_model(self, args: PretrainArgs) -> CausalLM:
        request = request_model(args)
        return request.build(self.length, self._data.needed_vocabulary(request.spec.vocab_size), {})

    def _check_groups(self, name: str, args: PretrainArgs) -> None:
        model = self._empty_model(args)
        try:
            divide_parameters(args.optim, dict(model.named_parameters()), model.parameter_roles())
        except UsageError as error:
            raise UsageError(f"the arm {name}: {error}") from error

    def _tuned(self, candidate: Candidate, trial: Trial) -> PretrainArgs:
        return with_learning_rate(with_options(candidate.args, trial.settings), self.learning_rate(candidate, trial))

    def _args(self, arm: Arm) -> PretrainArgs:
        changes = {
            "devices": 1,
            "train.log_interval": 1,
            "train.keep_checkpoints": 2,
            "eval.max_samples": self.eval_samples,
            "eval.interval": max(1, self.steps // CURVE_POINTS),
            "eval.initial_validation": False,
            "eval.final_validation": True,
            "eval.max_new_tokens": 0,
        }
        return with_steps(with_options(_with_held_out_data(arm.args, self.study), changes), self.steps)

    def _at_equal_cost(self, candidate: Candidate) -> Candidate:
        """Rescales the schedule to the baseline's cost. If that changes its length, it is tuned separately."""
        budget = self.cost(self.at_equal_steps[self.study.baseline].args)
        steps = max(1, self.steps * budget // self.cost(candidate.args))
        if steps == self.steps:
            return candidate
        return Candidate.from_arm(
            candidate.arm, rescale_schedule(candidate.args, steps), f"{candidate.label} ({steps:,} steps)"
        )


def with_each_arm(study: Study, options: dict[str, Any]) -> Study:
    return _with_each_arm(study, lambda _: {option: Derived(value, "") for option, value in options.items()})


def _with_each_arm(study: Study, derive: Callable[[PretrainArgs], dict[str, Derived]]) -> Study:
    arms = {}
    for name, arm in study.arms.items():
        derived = derive(arm.args)
        origins = arm.origins | {option: DERIVED for option, each in derived.items() if each.reason}
        arms[name] = dataclasses.replace(arm, args=with_derived(arm.args, derived), origins=origins)
    return dataclasses.replace(study, arms=arms)


def _with_held_out_data(args: PretrainArgs, study: Study) -> PretrainArgs:
    """Checks that the test data is held out. If there is none, half of the validation split becomes the test split."""
    if bool(args.data.val_path) != bool(study.test_path):
        raise UsageError("data.val_path and the study's test_path must both be set: one to tune on, one to test on.")
    with console.muted():
        folders = [find_splits(path, args.data, "data.path") for path, _ in args.data.mixture() if path]
        tuning = [source for sources in find_run_files(args.data).validation.values() for source in sources]
        test = held_out_files(args.data, study.test_path, "test_path", "test") if study.test_path else []
    if study.test_path:
        parts = ([source for folder in folders for source in folder.train], tuning, test)
        for one, other in itertools.combinations(({source.path.resolve() for source in part} for part in parts), 2):
            shared = one & other
            if shared:
                raise UsageError(f"{min(shared)} is in two of data.path, data.val_path and test_path. Separate them.")
    train, validation, test_share = args.data.split_weights()
    has_own_files = not args.data.split and folders and all(folder.val and folder.test for folder in folders)
    if args.data.val_path or test_share or has_own_files:
        return args
    return with_options(args, {"data.split": [train, validation / 2, validation / 2]})
