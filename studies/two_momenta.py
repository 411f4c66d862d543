"""A hint from a second, much older momentum, after AdEMAMix (Pagliardini et al., 2024)."""

from optim import hint_state


@hint_state("slow")
def two_momenta(grad, step, state, weight=20.0, horizon=100, ramp_steps=1000):
    """The weight starts at 0, because old gradients mislead while the model still changes fast."""
    state.slow = state.slow + (grad - state.slow) / horizon
    return grad + weight * (step / ramp_steps).clamp(max=1) * state.slow
