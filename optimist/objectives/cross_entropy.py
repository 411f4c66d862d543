"""Next-token prediction."""

from torch import Tensor

from optimist.causal_lm import to_device
from optimist.model.loss import cross_entropy
from optimist.protocols import Batch, Head, Metrics, Objective


class CrossEntropy(Objective):
    """The mean cross-entropy over the target tokens, fused with the head. It is the default."""

    def loss(self, hidden: Tensor, head: Head, batch: Batch, grad_scale: float = 1.0) -> tuple[Tensor, Metrics]:
        targets = to_device(batch.targets, hidden.device)
        return cross_entropy(hidden, head, targets, packed=batch.sequences is not None, gradient_scale=grad_scale), {}


def summed_loss(hidden: Tensor, head: Head, batch: Batch) -> Tensor:
    return CrossEntropy().loss(hidden, head, batch)[0]


def loss_per_target(hidden: Tensor, head: Head, batch: Batch) -> Tensor:
    return cross_entropy(hidden, head, to_device(batch.targets, hidden.device), packed=True, summed=False)
