"""Turns a study's arms into candidates: each arm at the baseline's steps, and at its gradient evaluations."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from args import VALIDATION_BATCHES, PretrainArgs, UsageError
from optimist.causal_lm import CausalLM
from optimist.config.access import with_options
from optimist.config.defaults import Derived, with_derived
from optimist.config.validate import check_has_data
from optimist.data.pretrain.corpus import Corpus, load_corpus
from optimist.data.tokenizer import DEFAULT_VOCAB_SIZE
from optimist.distributed.topology import find_topology
from optimist.model.loading.for_training import RequestedModel, request_model
from optimist.optimizers.groups import divide_parameters
from optimist.planning.auto import select_kernel
from optimist.planning.resolve import resolve_run, without_optimizer
from optimist.planning.schedule import TrainingSchedule
from optimist.planning.size import size_recipe
from optimist.study.design import Arm, Study, rescale_schedule, with_learning_rate, with_steps
from optimist.study.fairness import check_arms, differences, has_hint, is_same_value, starting_value
from optimist.study.held_out import check_separate, confirmation_data, on_test_data, with_held_out_data
from optimist.study.runs import Result
from optimist.study.search import Search, Trial
from optimist.utils import console, files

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
        base = with_held_out_data(study.arms[study.baseline].args, study)
        check_separate(study)
        request = request_model(base)
        self.length = request.length
        if base.data.path is None:
            model = request.build(self.length, request.spec.vocab_size or DEFAULT_VOCAB_SIZE, {})
            if model.footprint("cpu").parameters > LARGEST_FOR_BUILT_IN_DATA:
                check_has_data(base)
            study = self.study = with_each_arm(study, {"data.built_in": True})
        self._confirmation_data = confirmation_data(study)
        corpus, self.inputs = self._load(base, request)
        self.confirmation_inputs = self.inputs
        if study.confirm_path:
            _, self.confirmation_inputs = self._load(with_options(base, self._confirmation_data), request)
            if self.confirmation_inputs == self.inputs:
                raise UsageError("confirm_path has the same text as data.path. Give a corpus that is not tuned on.")
        self.epoch_samples = len(corpus.training_samples(self.length))
        self._data = corpus.training_data(self.length, None)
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

    def fingerprint(self) -> str:
        """Of all the data, the starting weights and the kind of device."""
        return files.fingerprint([self.inputs, self.confirmation_inputs] if self.study.confirm_path else self.inputs)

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
        return on_test_data(with_options(args, self._confirmation_data), self.study)

    def _load(self, args: PretrainArgs, request: RequestedModel) -> tuple[Corpus, Any]:
        """The corpus, and what the names of the runs on it cover besides their options."""
        corpora = [
            load_corpus(each, request.spec.vocab_size, request.tokenizer_folder)
            for each in (args, on_test_data(args, self.study))
        ]
        if not all(corpus.validation for corpus in corpora):
            raise UsageError("a study needs validation and test data. Give data.split three weights, such as 90,5,5.")
        for corpus in corpora:
            corpus.identify_by_digest()
        console.say(corpora[0].description)
        contents = [
            [corpus.identity(), [getattr(each, "digest", each.fingerprint) for each in corpus.sources]]
            for corpus in corpora
        ]
        return corpora[0], [contents, request.fingerprint(), find_topology(args).accelerator]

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
        return with_steps(with_options(with_held_out_data(arm.args, self.study), changes), self.steps)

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
