"""The auxiliary loss that balances the load on a mixture's experts."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from optimist.causal_lm import to_device


def takes_aux_loss(model: nn.Module, head_fn: object) -> bool:
    """Whether this pass is for a gradient. Preference tuning takes its own in evaluation mode, to turn dropout off."""
    return model.training or (head_fn is not None and torch.is_grad_enabled())


def loss_per_sample(
    loss: Callable[[tuple[Tensor, ...]], Tensor], router_logits: Sequence[Tensor], samples: Iterable[np.ndarray]
) -> Tensor:
    """`loss` of each sample's rows in every layer's logits.

    It is not a sum over tokens. Computed over a micro-batch, it would make the gradient depend on the batch's division.
    """
    stacked = torch.stack([logits.flatten(0, -2) for logits in router_logits])
    return torch.stack([loss(stacked[:, to_device(rows, stacked.device)].unbind()) for rows in samples]).float()


def load_balancing_loss(router_logits: Sequence[Tensor], top_k: int) -> Tensor:
    """The Switch Transformer's (Fedus et al., 2021), pooled over the layers. It is `top_k` for an even load."""
    probabilities = torch.cat(list(router_logits)).float().softmax(-1)
    is_chosen = torch.zeros_like(probabilities).scatter(1, probabilities.topk(top_k).indices, 1.0)
    return probabilities.size(1) * (is_chosen.mean(0) * probabilities.mean(0)).sum()
