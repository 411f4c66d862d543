"""The load on a mixture's experts, and the auxiliary loss that balances it."""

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


def load_balancing_losses(logits: Tensor, top_k: int, samples: Sequence[np.ndarray], in_each_layer: bool) -> Tensor:
    """The Switch Transformer's (Fedus et al., 2021) for each sample, from (layers, tokens, experts).

    It is `top_k` for an even load. transformers pools the layers, which lets each of them favor a few experts.
    """
    lengths = np.array([len(columns) for columns in samples])
    columns, owners = np.concatenate(samples), np.repeat(np.arange(len(samples)), lengths)
    probabilities = logits.index_select(1, to_device(columns, logits.device)).float().softmax(-1)
    is_chosen = torch.zeros_like(probabilities).scatter(2, probabilities.topk(top_k).indices, 1.0)
    both = torch.stack([is_chosen, probabilities])
    both = both if in_each_layer else both.mean(1, keepdim=True)
    sums = both.new_zeros(2, both.size(1), len(samples), both.size(3))
    shares, means = sums.index_add(2, to_device(owners, logits.device), both)
    return logits.size(2) * (shares * means).sum(2).mean(0) / to_device(lengths**2, logits.device)


def count_choices(logits: Tensor, top_k: int) -> Tensor:
    """How many tokens each expert gets, from (layers, tokens, experts) to (layers, experts)."""
    chosen = logits.detach().topk(top_k).indices.flatten(1)
    return chosen.new_zeros(logits.size(0), logits.size(2)).scatter_add_(1, chosen, torch.ones_like(chosen))


def has_grouped_product(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0))
