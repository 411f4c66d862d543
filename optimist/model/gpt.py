"""litgpt's GPT, with a fused loss, and with GPT-2's learned positions and dropout."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import litgpt.model
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from optimist.model.config import Config
from optimist.model.loss import head_loss


class GPT(litgpt.model.GPT):
    config: Config

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.compiles_loss = self.recomputes_blocks = False
        if config.learned_positions:
            self.transformer["wpe"] = nn.Embedding(config.position_offset + config.block_size, config.n_embd)
        self.tie()
        for index, block in enumerate(self.transformer.h):
            if config.attention_dropout:
                block.attn = DropoutAttention(config, index)
            if config.dropout:
                for branch in (block.attn, block.mlp):
                    branch.register_forward_hook(functools.partial(_drop_output, config.dropout))

    def tie(self) -> None:
        if self.config.tie_embeddings:
            self.lm_head.weight = self.transformer.wte.weight

    def forward(
        self,
        idx: Tensor,
        input_pos: Tensor | None = None,
        input_pos_maxp1: int | None = None,
        *,
        targets: Tensor | None = None,
        gradient_scale: float = 1.0,
    ) -> Tensor:
        """The logits or, given `targets`, the loss summed over them. See `head_loss`."""
        if targets is None:
            with self.transformer.wte.register_forward_hook(lambda _, __, x: self._positioned(x, input_pos)):
                return super().forward(idx, input_pos, input_pos_maxp1)
        return head_loss(
            self.hidden_states(idx),
            self.lm_head,
            targets,
            softcap=self.config.final_logit_softcapping,
            gradient_scale=gradient_scale,
            compiled=self.compiles_loss,
        )

    def hidden_states(self, idx: Tensor) -> Tensor:
        """What the head sees. litgpt's `forward` cannot stop there."""
        x = self._positioned(self.transformer.wte(idx), None)
        if self.config.scale_embeddings:
            x = x * torch.tensor(self.config.n_embd**0.5, dtype=x.dtype)
        rope = self.cos[None, : idx.size(1)], self.sin[None, : idx.size(1)]
        bases = self.config.rope_indices
        for index, block in enumerate(self.transformer.h):
            tables = rope if bases is None else [table[..., bases[index]] for table in rope]
            x = checkpoint(block, x, *tables, use_reentrant=False) if self.recomputes_blocks else block(x, *tables)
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
        """The trainable parameters, by how optimizers treat them. `row_blocks` are the heights of stacked matrices."""
        kinds: dict[str, list[nn.Parameter]] = {kind: [] for kind in ("qkv", "matrices", "embeddings", "head", "vectors")}
        for name, param in self.named_parameters():
            if param.requires_grad:
                kinds[self._kind_of(name, param)].append(param)
        groups: list[dict[str, Any]] = [{"kind": kind, "params": params} for kind, params in kinds.items()]
        groups[0] |= {"kind": "matrices", "row_blocks": self.config.qkv_rows()}
        return groups

    def _kind_of(self, name: str, param: Tensor) -> str:
        if param.ndim < 2:
            return "vectors"
        if name.startswith("transformer.h."):
            return "qkv" if name.endswith(".qkv.weight") else "matrices"
        return "head" if name.startswith("lm_head.") else "embeddings"  # a tied embedding goes by the head's name

    def flops_per_token(self) -> int:
        """Of a forward and backward pass, counted as PaLM's MFU does: 6 per weight used, and full attention."""
        config = self.config
        weights = float(self.lm_head.weight.numel())
        for name, param in self.transformer.h.named_parameters():
            weights += param.numel() * (config.n_expert_per_token / config.n_expert if ".experts." in name else 1)
        return round(6 * weights + 12 * config.n_layer * config.n_head * config.head_size * self.max_seq_length)


class DropoutAttention(litgpt.model.CausalSelfAttention):
    tensor_rank: int | None = None
    """Tensor-parallel ranks share their random draws, but each must drop in its own heads differently."""

    def scaled_dot_product_attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        scale = self.mscale**2 / math.sqrt(self.config.attention_scores_scalar or self.config.head_size)
        dropout = self.config.attention_dropout if self.training else 0.0
        with nullcontext() if self.tensor_rank is None else _own_draws(q.device, self.tensor_rank):
            attended = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, scale=scale)
        return attended.transpose(1, 2)


@contextmanager
def _own_draws(device: torch.device, rank: int) -> Iterator[None]:
    seed = int(torch.randint(2**62, ())) + rank
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        (torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator).manual_seed(seed)
        yield


def _drop_output(rate: float, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return F.dropout(output, rate, module.training)
