"""The objectives that `objective.name` selects."""

from args import RunArgs, UsageError, split_names
from optimist.callbacks.base import Callback
from optimist.causal_lm import CausalLM
from optimist.data.training_data import TrainingData
from optimist.interfaces import Objective
from optimist.objectives.cross_entropy import CrossEntropy
from optimist.objectives.distillation import Distillation
from optimist.objectives.grpo import GRPO
from optimist.objectives.preference import Preference
from optimist.objectives.reward_report import RewardReport
from optimist.objectives.tools import Tools


def select_objective(
    args: RunArgs, model: CausalLM, data: TrainingData, given: Objective | None
) -> tuple[Objective, list[Callback]]:
    """With the callbacks that it needs. The model's weights are not loaded yet."""
    name = args.objective.name
    if name == "cross_entropy":
        return CrossEntropy() if given is None else given, []
    if given is not None:
        raise UsageError("the run was given both an objective and objective.name. Keep one.")
    if name == "grpo":
        grpo = GRPO(args, model, data, load_tools(args))
        return grpo, [RewardReport(grpo)]
    return Distillation(args, data) if name == "distill" else Preference(args.objective, model), []


def load_tools(args: RunArgs) -> Tools | None:
    return Tools(split_names(args.objective.tools)) if args.objective.tools else None


def keeps_batches(objective: Objective) -> bool:
    """Whether it is known to train on any batch as it is, and before its `setup`."""
    return type(objective) in (CrossEntropy, Preference)
