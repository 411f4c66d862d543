"""NorMuon (Li et al., 2025), a baseline for the studies. It needs whole matrices, so it cannot run on shards."""

import torch

from optim import Muon


class NorMuon(Muon):
    """Muon, with each row of an orthogonalized update divided by the root of its running mean square.

    The update then gets back its former norm, so that Muon's learning rates carry over.
    """

    def reshape_all(self, updates, group):
        if not self.shards.are_whole:
            raise ValueError("NorMuon cannot run on shards")
        for batch in super().reshape_all(updates, group):
            for param, update in batch.items():
                # Without the learning rate, or the schedule would weight the average.
                squares = (update / (group["lr"] or 1)).square().mean(-1, keepdim=True)
                variance = self.state[param].setdefault("row_variance", torch.zeros_like(squares))
                variance.lerp_(squares, 1 - group["betas"][1])
                normalized = update / (variance.sqrt() + group["eps"])
                update.copy_(normalized * (update.norm() / normalized.norm().clamp(min=1e-30)))
            yield batch
