"""litgpt's mixture of experts, with the tokens sorted by expert and each layer of all experts as one product."""

from typing import Any

import litgpt.model
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optimist.model.experts import has_grouped_product

ALIGNMENT = 8  # elements. The grouped product needs rows that are multiples of 16 bytes


class Experts(litgpt.model.LLaMAMoE):
    gate: Any
    experts: Any
    routed: list[Tensor] | None = None
    """While it is set, it gets the router's logits."""

    @torch.compiler.disable  # the experts' numbers of tokens change with every batch
    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        weights, chosen = self._route(rows)
        y = self._mix(rows, weights * self.config.routed_scaling_factor, chosen).view_as(x)
        return y + self.shared_experts(x) if self.config.n_shared_expert else y

    def _route(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        if self.config.n_expert_groups:
            return self.gate(rows)
        logits = self.gate(rows).float()
        if self.routed is not None:
            self.routed.append(logits)
        top, chosen = logits.topk(self.config.n_expert_per_token)
        if self.config.n_expert_per_token > 1:
            return top.softmax(1), chosen
        # A softmax over one expert is 1, and has no gradient. This is 1 too, with that of its log-probability.
        log_probability = top - logits.logsumexp(1, keepdim=True)
        return 1 + (log_probability - log_probability.detach()), chosen

    def _mix(self, rows: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(len(self.experts), device=rows.device), right=True)
        tokens = order // chosen.size(1)
        inputs = rows.index_select(0, tokens)
        if self._can_group(rows.device):
            outputs = self._grouped(inputs, ends.int())
        else:
            parts = inputs.tensor_split(ends[:-1].tolist())
            outputs = torch.cat([expert(part) for expert, part in zip(self.experts, parts, strict=True)])
        weighted = outputs * weights.flatten().index_select(0, order)[:, None]
        return weighted.new_zeros(rows.shape).index_add_(0, tokens, weighted).to(rows.dtype)

    def _can_group(self, device: torch.device) -> bool:
        """Not with adapters, biases or quantized weights."""
        first = self.experts[0]
        return has_grouped_product(device) and all(
            isinstance(layer, nn.Linear)
            and type(layer).__module__.startswith(("torch.", "optimist."))
            and layer.bias is None
            and layer.in_features % ALIGNMENT == 0
            for layer in (first.fc_1, first.fc_2, first.proj)
        )

    def _grouped(self, inputs: Tensor, ends: Tensor) -> Tensor:
        device = inputs.device.type  # the grouped product ignores autocast
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype

        def product(x: Tensor, name: str) -> Tensor:
            stacked = torch.stack([getattr(expert, name).weight for expert in self.experts]).to(dtype)
            return F.grouped_mm(x, stacked.mT, offs=ends)

        inputs = inputs.to(dtype)
        return product(F.silu(product(inputs, "fc_1")) * product(inputs, "fc_2"), "proj")
