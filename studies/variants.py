"""omuon with the changes that the studies try, each behind a switch in optim.init_args."""

import math

import torch

from optim import OMuon
from optim.base import root
from optim.muon import ADAM_UPDATE_RMS, NEWTON_SCHULZ

# Amsel, Persson, Musco and Gower, "The Polar Express" (2025): the best quintic for each step, with their margin.
POLAR_EXPRESS = [
    (a / 1.01, b / 1.01**3, c / 1.01**5)
    for a, b, c in [
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    ]
]


class Variant(OMuon):
    def __init__(
        self,
        params,
        qkv_apart=False,
        polar_express=False,
        even_rows=False,
        hint_weight=1.0,
        learns_weight=False,
        offset_beta=None,
        **options,
    ):
        self.slots = (*OMuon.slots, "hint", "agreement") if learns_weight else OMuon.slots
        super().__init__(params, **options)
        self.qkv_apart, self.even_rows, self.offset_beta = qkv_apart, even_rows, offset_beta
        self.coefficients = POLAR_EXPRESS if polar_express else [NEWTON_SCHULZ] * 5
        for group in self.param_groups:
            group.update(hint_weight=float(hint_weight), learns_weight=learns_weight)

    @staticmethod
    def update(g, h, s, c):
        m = s.momentum = c.beta1 * s.momentum + c.blend1 * g
        v = s.variance = c.beta2 * s.variance + c.blend2 * g * g
        if c.learns_weight:  # the least-squares weight with which the last hints predicted this tensor's gradients
            s.agreement = c.beta2 * s.agreement + c.blend2 * g * s.hint
            h = h * (s.agreement.sum() / (v.sum() + 1e-30)).clamp(-1, 1)
        h = c.hint_weight * h
        m, v = c.beta1 * m + c.blend1 * h, c.beta2 * v + c.blend2 * h * h
        return -c.lr * c.debias1 * m / root(v * c.debias2, c)

    def reshape(self, update, group):
        is_qkv = update.size(0) == 3 * update.size(1)  # in the studies' models
        blocks = update.chunk(3) if self.qkv_apart and is_qkv else [update]
        return torch.cat([self._orthogonal(block) for block in blocks]) * (group["lr"] * ADAM_UPDATE_RMS)

    def _orthogonal(self, block):
        """With a root mean square of about 1."""
        tall = block.size(0) > block.size(1)
        x = block.T if tall else block
        x = x / (x.norm() + 1e-30)
        for a, b, c in self.coefficients:
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        if self.even_rows:  # every neuron moves as far, as in NorMuon (Li et al., 2025), without its running average
            x = x / (x.norm(dim=0, keepdim=True) + 1e-30) * x.norm() / math.sqrt(x.size(1))
        return (x.T if tall else x) * math.sqrt(max(block.shape))

    @torch.no_grad()
    def step(self, closure=None, *, scale=1.0):
        """Mango's offset (github.com/ZQZCalin/trainit): a running average of the updates is added to each."""
        params = [param for group in self.param_groups for param in group["params"]] if self.offset_beta else []
        before = [param.clone() for param in params]
        super().step(closure, scale=scale)
        for param, old in zip(params, before, strict=True):
            offset = self.state[param].setdefault("offset", torch.zeros_like(param))
            param.add_(offset.lerp_(param - old, 1 - self.offset_beta))
