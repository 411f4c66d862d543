"""The objectives that `objective.name` selects. Each is built from its options and the model, which has no weights yet."""

from collections.abc import Callable

from args import ObjectiveArgs
from optimist.causal_lm import CausalLM
from optimist.objectives.cross_entropy import CrossEntropy
from optimist.objectives.preference import Preference
from optimist.protocols import Objective

OBJECTIVES: dict[str, Callable[[ObjectiveArgs, CausalLM], Objective]] = {
    "cross_entropy": lambda args, model: CrossEntropy(),
    "dpo": Preference,
    "simpo": Preference,
}
