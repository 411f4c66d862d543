"""litgpt's GPT, with a fused loss, packed samples, and GPT-2's learned positions and dropout."""

import functools
from dataclasses import dataclass
from typing import Any

import litgpt.model
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from args import UsageError
from optimist import console
from optimist.model.lora import Adapted, is_adapter
from optimist.model.loss import chunk_rows_for, head_loss, target_losses
from optimist.model.native.attention import Attention, Packing
from optimist.model.native.config import Config


class GPT(litgpt.model.GPT):
    config: Config

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.compiles_loss = self.recomputes_blocks = False
        if config.learned_positions:
            self.transformer["wpe"] = nn.Embedding(config.position_offset + config.block_size, config.n_embd)
        self.tie()
        for index, block in enumerate(self.transformer.h):
            if not config.latent_attention:
                block.attn = Attention(config, index)
            if config.dropout:
                for branch in (block.attn, block.mlp):
                    branch.register_forward_hook(functools.partial(_drop_output, config.dropout))

    @property
    def head(self) -> nn.Linear:
        """Without its adapter."""
        return self.lm_head.linear if isinstance(self.lm_head, Adapted) else self.lm_head

    def tie(self) -> None:
        if self.config.tie_embeddings:
            self.head.weight = self.transformer.wte.weight

    def forward(
        self,
        idx: Tensor,
        input_pos: Tensor | None = None,
        input_pos_maxp1: int | None = None,
        *,
        targets: Tensor | None = None,
        sequences: list[np.ndarray] | None = None,
        gradient_scale: float = 1.0,
        summed: bool = True,
    ) -> Tensor:
        """The logits or, given `targets`, the loss summed over them (see `head_loss`) or else each one's.

        With `sequences`, `idx` is one row of packed samples, and these are the columns of each.
        """
        if targets is None and sequences is None:
            with self.transformer.wte.register_forward_hook(lambda _, __, x: self._positioned(x, input_pos)):
                return super().forward(idx, input_pos, input_pos_maxp1)
        hidden = self.hidden_states(idx, None if sequences is None else Packing.of(sequences, idx.device))
        softcap = self.config.final_logit_softcapping
        if targets is None:
            logits = self.lm_head(hidden)
            return logits if softcap is None else litgpt.model.do_softcapping(logits, softcap)
        if sequences is not None:  # prompts are long enough to repay a GPU's wait for the count
            hidden, targets = hidden[targets >= 0], targets[targets >= 0]
        hidden, head = self.lm_head.as_one_product(hidden) if isinstance(self.lm_head, Adapted) else (hidden, self.head)
        if not summed:
            return target_losses(hidden, head, targets, softcap=softcap)
        return head_loss(
            hidden, head, targets, softcap=softcap, gradient_scale=gradient_scale, compiled=self.compiles_loss
        )

    def hidden_states(self, idx: Tensor, packing: Packing | None = None) -> Tensor:
        """What the head sees. litgpt's `forward` cannot stop there."""
        if packing and self.config.latent_attention:
            raise UsageError("a model with latent attention cannot take packed examples, so it cannot be finetuned.")
        x = self._positioned(self.transformer.wte(idx), packing.positions if packing else None)
        if self.config.scale_embeddings:
            x = x * torch.tensor(self.config.n_embd**0.5, dtype=x.dtype)
        rows = packing.positions if packing else slice(idx.size(1))
        rope, bases = (self.cos[rows][None], self.sin[rows][None]), self.config.rope_indices
        for index, block in enumerate(self.transformer.h):
            given = x, *(rope if bases is None else [table[..., bases[index]] for table in rope]), packing
            x = checkpoint(block, *given, use_reentrant=False) if self.recomputes_blocks else block(*given)
        return self.transformer.ln_f(x)

    def _positioned(self, x: Tensor, positions: Tensor | None) -> Tensor:
        if self.config.learned_positions:
            positions = torch.arange(x.size(1), device=x.device) if positions is None else positions
            x = x + self.transformer.wpe(positions + self.config.position_offset)
        return F.dropout(x, self.config.embedding_dropout, self.training)

    def compile_blocks(self) -> None:
        """The blocks share one compiled graph, so a deep model compiles as fast as a shallow one."""
        self.compiles_loss = True
        for block in self.transformer.h:
            block.compile()

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The trainable parameters, by how optimizers treat them."""
        kinds: dict[str, list[nn.Parameter]] = {kind: [] for kind in ("matrices", "embeddings", "head", "vectors")}
        for name, param in self.named_parameters():
            if param.requires_grad:
                kinds[self._kind_of(name, param)].append(param)
        return [{"kind": kind, "params": params} for kind, params in kinds.items()]

    def _kind_of(self, name: str, param: Tensor) -> str:
        if param.ndim < 2:
            return "vectors"
        if name.startswith("transformer.h.") or is_adapter(name):
            return "matrices"
        return "head" if name.startswith("lm_head.") else "embeddings"  # a tied embedding goes by the head's name

    def description(self) -> str:
        config = self.config
        adapters = sum(param.numel() for name, param in self.named_parameters() if is_adapter(name))
        return (
            f"{config.name or 'custom'}: {console.count(sum(param.numel() for param in self.parameters()) - adapters)} "
            f"parameters, {console.plural(config.n_layer, 'layer')} of width {config.n_embd:,}"
        ) + f", frozen, with adapters of {console.count(adapters)}" * bool(adapters)

    def flops_per_token(self) -> int:
        """Of both passes, counted as PaLM's MFU does: 6 per weight used (4 if it is frozen), and full attention."""
        config, flops = self.config, 0.0
        for name, param in (*self.lm_head.named_parameters(), *self.transformer.h.named_parameters()):
            share = config.n_expert_per_token / config.n_expert if ".experts." in name else 1
            flops += (6 if param.requires_grad else 4) * param.numel() * share
        return round(flops + 12 * config.n_layer * config.n_head * config.head_size * self.max_seq_length)


def _drop_output(rate: float, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return F.dropout(output, rate, module.training)


@dataclass(frozen=True)
class Footprint:
    """All in elements. Activations are what one token leaves for the backward pass."""

    parameters: int
    trainable: int
    frozen_in_blocks: int
    block_parameters: int
    """Of the largest block."""
    head_parameters: int
    outer_parameters: int
    """Of all that is in no block."""
    blocks: int
    width: int
    whole_activations: int
    """Per block, those that every tensor-parallel rank holds whole."""
    split_activations: int
    """Per block, those that tensor parallelism splits."""
    attention_scores: int
    """Per block, where attention cannot use a kernel that keeps none."""
    loss_rows: int
    vocabulary: int


def footprint(model: GPT, device: str) -> Footprint:
    config = model.config
    per_block = [sum(param.numel() for param in block.parameters()) for block in model.transformer.h]
    parameters = sum(param.numel() for param in model.parameters())

    norms = 2 - config.shared_attention_norm + config.post_attention_norm + config.post_mlp_norm
    per_norm = 3 if config.norm_class_name == "RMSNorm" else 2  # its input and output, and litgpt's unscaled output
    whole = (norms * per_norm - config.parallel_residual + 2 * bool(config.dropout)) * config.n_embd
    queries, keys = config.n_head * config.head_size, config.n_query_groups * config.head_size
    attention = 3 * queries + (queries if keys < queries else queries + 2 * keys)
    per_unit = {"GptNeoxMLP": 2, "ReLUMLP": 1}.get(config.mlp_class_name, 4)
    units = (config.moe_intermediate_size or config.intermediate_size) * max(1, config.n_expert_per_token)
    keeps_scores = config.attention_logit_softcapping or (config.attention_dropout and device == "cpu")
    return Footprint(
        parameters=parameters,
        trainable=sum(param.numel() for param in model.parameters() if param.requires_grad),
        frozen_in_blocks=sum(param.numel() for param in model.transformer.h.parameters() if not param.requires_grad),
        block_parameters=max(per_block),
        head_parameters=model.head.weight.numel(),
        outer_parameters=parameters - sum(per_block),
        blocks=config.n_layer,
        width=config.n_embd,
        whole_activations=whole,
        split_activations=attention + per_unit * units,
        attention_scores=3 * config.n_head * model.max_seq_length if keeps_scores else 0,
        loss_rows=chunk_rows_for(config.padded_vocab_size, device),
        vocabulary=config.padded_vocab_size,
    )
