"""Turns a study's arms into candidates: each arm at the baseline's steps, and at its gradient evaluations."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from args import PretrainArgs, UsageError
from optim.catalog import find_optimizer
from optimist import console
from optimist.data.corpus import load_corpus
from optimist.data.sources import find_files, training_files, validation_files
from optimist.distributed.topology import find_topology
from optimist.model.requested import request_model
from optimist.planning.schedule import TrainingSchedule
from optimist.study.design import Arm, Study, get_option, rescale_schedule, with_learning_rate, with_options, with_steps
from optimist.study.runs import Result
from optimist.study.search import Search, Trial

CURVE_POINTS = 10
DIAGNOSTIC_POINTS = 20


@dataclass
class Candidate:
    """An arm at one run length, with its own hyperparameter search."""

    arm: Arm
    args: PretrainArgs
    label: str
    search: Search
    trials: list[Result] = field(default_factory=list)
    seeds: list[Result] = field(default_factory=list)

    @classmethod
    def from_arm(cls, arm: Arm, args: PretrainArgs, label: str) -> "Candidate":
        untried = {key: [v for v in values if v != get_option(args, key)] for key, values in arm.tuned_fields.items()}
        return cls(arm, args, label, Search(untried))


class StudyContext:
    """The candidates of a study, and what they share: the data, the sequence length and the held-out samples."""

    def __init__(self, study: Study) -> None:
        self.study = study
        base = _with_held_out_data(study.arms[study.baseline].args, study)
        request = request_model(base)
        self.length, vocab_size = request.length, request.definition.vocab_size
        corpora = [load_corpus(args, vocab_size, request.tokenizer_folder) for args in (base, self.held_out(base))]
        if not all(corpus.validation for corpus in corpora):
            raise UsageError("a study needs validation and test data. Give data.split three weights, such as 90,5,5.")
        self.epoch_samples = len(corpora[0].training_samples(self.length))
        self.inputs: Any = [
            [[corpus.identity(), [cache.digest for cache in corpus.caches]] for corpus in corpora],
            request.fingerprint(),
            find_topology(base).accelerator,
        ]
        console.say(corpora[0].description)

        self.steps = self.schedule(base).total_steps
        self.eval_samples = base.validation_samples()
        self.at_equal_steps = {name: Candidate.from_arm(arm, self._args(arm), name) for name, arm in study.arms.items()}
        self.at_equal_cost = {name: self._at_equal_cost(candidate) for name, candidate in self.at_equal_steps.items()}

    @property
    def candidates(self) -> list[Candidate]:
        return list({id(c): c for c in (*self.at_equal_steps.values(), *self.at_equal_cost.values())}.values())

    def schedule(self, args: PretrainArgs) -> TrainingSchedule:
        return TrainingSchedule(args.train, args.optim, self.length, self.epoch_samples)

    def cost(self, args: PretrainArgs) -> int:
        """A run's gradient evaluations: the number of samples that go through a backward pass."""
        return self.schedule(args).total_samples * args.optim.passes_per_step()

    def learning_rate(self, candidate: Candidate, trial: Trial) -> float:
        return float(f"{candidate.args.optim.learning_rate * self.study.rate_factor**trial.level:.4g}")

    def trial_args(self, candidate: Candidate, trial: Trial) -> PretrainArgs:
        args = self._tuned(candidate, trial)
        takes_hints = "hint_method" in (find_optimizer(args.optim.name).settings or ()) or args.optim.hint_method
        if self.study.hint_quality and takes_hints and not args.log.diagnostics_interval:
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


def _with_held_out_data(args: PretrainArgs, study: Study) -> PretrainArgs:
    """Checks that the test data is held out. If there is none, half of the validation split becomes the test split."""
    if bool(args.data.val_path) != bool(study.test_path):
        raise UsageError("data.val_path and the study's test_path must both be set: one to tune on, one to test on.")
    if study.test_path:
        tuning = [source for sources in validation_files(args.data).values() for source in sources]
        training = [source for sources in training_files(args.data) for source in sources]
        parts = (training, tuning, find_files(study.test_path, args.data, "test_path"))
        for one, other in itertools.combinations(({source.path.resolve() for source in part} for part in parts), 2):
            if shared := one & other:
                raise UsageError(f"{min(shared)} is in two of data.path, data.val_path and test_path. Separate them.")
    train, validation, test = args.data.split_weights()
    if args.data.val_path or test:
        return args
    return with_options(args, {"data.split": [train, validation / 2, validation / 2]})
