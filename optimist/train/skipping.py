"""When a step is skipped, and when so many have been that the run has diverged."""

from lightning.fabric import Fabric

from args import OptimArgs
from optimist.callbacks.base import Callback
from optimist.distributed.collectives import all_gather, sum_over_ranks
from optimist.errors import DivergedError
from optimist.interfaces import GradStats, TrainState
from optimist.utils import console

# Skip reasons. They are stored in metrics.jsonl and events.jsonl.
NOT_FINITE = "non-finite gradient"
ABOVE_MAX_NORM = "gradient above max_norm"
OVERFLOW = "overflow"
LISTED = "train.skip_steps"

MAX_SKIPS_AT_END = 3  # a run that ends in this many has diverged, even if there was no time for more


def may_veto(callback: Callback) -> bool:
    """Optimist's own callbacks go by figures that all ranks share. Another's answer may differ between them."""
    return getattr(callback.should_skip_step, "__func__", None) is not Callback.should_skip_step


def select_skip_reason(
    fabric: Fabric, optim: OptimArgs, grads: GradStats, vetoes: list[str | None], may_differ: bool
) -> str | None:
    """The same on all ranks, which must all call it. `vetoes` are the answers of this rank's callbacks."""
    veto = next(filter(None, vetoes), None)
    if may_differ and sum_over_ranks(fabric, veto is not None)[0]:  # ranks that disagreed would drift apart
        veto = next(filter(None, all_gather(fabric, veto)))
    if not grads.is_finite:
        return NOT_FINITE
    if veto:
        return str(veto)
    if optim.skip_above_max_norm and optim.max_norm and grads.norm > optim.max_norm:
        return ABOVE_MAX_NORM
    return None


def count_skip(state: TrainState, reason: str | None) -> None:
    if reason is None:
        state.skipped_in_a_row = 0
    elif reason in (NOT_FINITE, ABOVE_MAX_NORM):
        state.skipped_in_a_row += 1


def check_not_diverged(state: TrainState, reason: str, limit: int, is_last_step: bool, is_fp16: bool = False) -> None:
    """Called after a skipped step."""
    if is_last_step:
        limit = min(limit, state.step, MAX_SKIPS_AT_END if reason == NOT_FINITE else limit)
    if state.skipped_in_a_row < limit:
        return
    steps = f"{console.plural(state.skipped_in_a_row, 'step')} in a row, up to step {state.step}"
    if reason == ABOVE_MAX_NORM:
        raise DivergedError(f"the gradient was above optim.max_norm in {steps}. Raise it, or clip instead.")
    fp32 = ", or --precision 32-true, since some models overflow fp16" if is_fp16 else ""
    raise DivergedError(f"the loss or its gradient was not finite in {steps}. Try a lower optim.learning_rate{fp32}.")
