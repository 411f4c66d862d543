"""The objectives that `objective.name` selects, each built from its options and the model before it is loaded."""

from collections.abc import Callable

from args import ObjectiveArgs
from optimist.causal_lm import CausalLM
from optimist.interfaces import Objective
from optimist.objectives.cross_entropy import CrossEntropy
from optimist.objectives.preference import Preference

OBJECTIVES: dict[str, Callable[[ObjectiveArgs, CausalLM], Objective]] = {
    "cross_entropy": lambda args, model: CrossEntropy(),
    "dpo": Preference,
    "simpo": Preference,
}


def is_built_in(objective: Objective) -> bool:
    return type(objective).__module__.startswith(f"{__package__}.")
