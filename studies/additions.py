"""osoap with the additions that the studies try, each behind a switch in optim.init_args.

They follow the descriptions in modded-nanogpt's optimizer track, with horizons scaled to a short run.
"""

import torch

from optim import OSoap


class Variant(OSoap):
    """With no switch set, it is osoap.

    Args:
        look_ahead: The weights move on by this multiple of a running average of their moves, in `look_ahead_steps`.
        cautious_decay: Weight decay applies only where the update also moves a weight toward zero.
        average_from: From this step the weights are averaged. Evaluation takes 0.6 of the average.
    """

    def __init__(
        self, params, look_ahead=0.0, look_ahead_steps=(30, 150), cautious_decay=False, average_from=None, **options
    ):
        super().__init__(params, **options)
        self.look_ahead, self.look_ahead_steps = look_ahead, range(*look_ahead_steps)
        self.cautious_decay, self.average_from = cautious_decay, average_from
        self.steps, self.peak_lr, self.moves, self.jumps, self.averages = 0, 0.0, {}, {}, {}

    @torch.no_grad()
    def step(self, closure=None, **options):
        self.steps, lr = self.steps + 1, self.param_groups[0]["lr"]
        self.peak_lr = max(self.peak_lr, lr)
        before = {param: (param.clone(), group) for group in self.param_groups for param in group["params"]}
        super().step(closure, **options)
        for param, (old, group) in before.items():
            if self.cautious_decay:
                decay = group["lr"] * group["weight_decay"] * old
                param.add_(decay * ((param - old + decay) * old > 0))
            if self.look_ahead:
                move = self.moves.setdefault(param, torch.zeros_like(param))
                move.lerp_(param - old + self.jumps.get(param, 0), 0.05)
                self.jumps[param] = move * (self.steps in self.look_ahead_steps) * self.look_ahead * lr / self.peak_lr
                param.add_(self.jumps[param])
            if self.average_from and self.steps >= self.average_from:
                self.averages.setdefault(param, param.clone()).lerp_(param, 0.1)

    def train(self):
        """The trainer restores the weights."""

    @torch.no_grad()
    def eval(self):
        for param, average in self.averages.items():
            param.lerp_(average, 0.6)
