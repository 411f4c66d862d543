"""The learning rate of a run that starts from trained weights. docs/results.md has the evidence."""

import math

import numpy as np

from args import LORA_ALPHA, RunArgs
from optimist.causal_lm import CausalLM
from optimist.config.defaults import Derived

LARGE_MODEL = 9e8  # parameters
RATE_FOR_LARGE_MODELS = 1e-5  # the published one. Higher rates have caused loss spikes
# The best rates that were measured at each width. They lead down to the published one.
WIDTHS, RATES = (32, 128, 576, 2048), (1e-2, 5e-3, 3e-4, RATE_FOR_LARGE_MODELS)
# A published model has been trained for far longer, and takes steps in proportion to its weights.
RATE_PER_WEIGHT = 4e-3
USUAL_WEIGHT = 0.02
LONGEST_SHORT_RUN = 200  # steps. Up to about there, the best rate did not fall with the length
WIDEST_FOR_LORA = 4096
HIGHEST_FOR_LORA = 8e-3  # at three times this, an adapter learned nothing


def finetuning_rate(args: RunArgs, model: CausalLM, steps: int) -> Derived:
    footprint = model.footprint("cpu")
    width = footprint.width or round(1.3 * footprint.parameters ** (1 / 3))
    rate, reason = _full_rate(model, width, footprint.parameters, steps)
    if args.lora.r:
        # An adapter changes a weight by about alpha / sqrt(width) for each unit that its own parameters move.
        factor = min(math.sqrt(min(width, WIDEST_FOR_LORA)) / 2, HIGHEST_FOR_LORA / rate)
        factor *= math.sqrt(LORA_ALPHA / (args.lora.alpha or LORA_ALPHA))
        rate, reason = rate * factor, f"{reason}, x {factor:.1f} for LoRA"
    if args.trains_on_pairs() or args.objective.name == "grpo":
        factor = 30 if args.lora.r and footprint.parameters >= LARGE_MODEL else 10
        rate, reason = rate / factor, f"{reason}, / {factor} for preferences and rewards, as in TRL and tinker"
    return Derived(float(f"{rate:.2g}"), reason)


def _full_rate(model: CausalLM, width: int, parameters: int, steps: int) -> tuple[float, str]:
    if parameters >= LARGE_MODEL:
        return RATE_FOR_LARGE_MODELS, f"{RATE_FOR_LARGE_MODELS:g} from about 1B parameters"
    rate = math.exp(np.interp(math.log(width), np.log(WIDTHS), np.log(RATES)))
    reason = f"{rate:.2g} for a model pretrained here at width {width:,}"
    if not model.is_pretrained_here:
        weight = model.mean_weight()
        rate = min(rate, RATE_PER_WEIGHT * (weight or USUAL_WEIGHT))
        basis = f"weights of about {weight:.2g}" if weight else "usual weights, since these were not measured"
        reason = f"{rate:.2g} for width {width:,} and {basis}"
    factor = max(
        min(1.0, (LONGEST_SHORT_RUN / steps) ** 0.25), RATE_FOR_LARGE_MODELS / max(rate, RATE_FOR_LARGE_MODELS)
    )
    return rate * factor, reason + (f", x {factor:.2f} for {steps:,} steps" if factor < 1 else "")
