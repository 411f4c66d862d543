"""litgpt's GPT as a `CausalLM`, with packed samples, and GPT-2's learned positions and dropout."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import litgpt.model
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from args import UsageError
from optimist.causal_lm import Footprint, KVCache, Role
from optimist.interfaces import Head
from optimist.model.adapters import lora, quantization
from optimist.model.adapters.lora import is_adapter
from optimist.model.attention import select_kernel
from optimist.model.built_in import BuiltInLM, Outline
from optimist.model.cached_attention import CachedPass
from optimist.model.experts import count_choices, load_balancing_losses, takes_aux_loss
from optimist.model.loading.state_dict import LazyStateDict
from optimist.model.native.attention import Attention, Layout
from optimist.model.native.config import Config
from optimist.model.native.context_parallel import Slices, check_has_slices
from optimist.model.native.experts import Experts
from optimist.model.native.fused_layers import fuse_layers
from optimist.model.native.kv_cache import NativeCache
from optimist.model.native.stage import Stage, check_has_stages
from optimist.model.native.tensor_parallel import check_splits, split_model
from optimist.model.native.yarn import yarn_tables
from optimist.model.packing import Packing
from optimist.utils.seeds import derive_seed

VOCABULARY_TENSORS = ("transformer.wte.weight", "lm_head.weight", "lm_head.bias")


class GPT(litgpt.model.GPT, BuiltInLM):
    config: Config
    transformer: Any
    lm_head: Any
    cos: Tensor
    sin: Tensor
    set_kv_cache: Any
    clear_kv_cache: Any
    has_exact_kv_cache = True

    def __init__(self, config: Config) -> None:
        litgpt.model.GPT.__init__(self, config)
        self.vocab_size = config.padded_vocab_size
        self.checkpoints_activations = False
        if config.learned_positions:
            self.transformer["wpe"] = nn.Embedding(config.position_offset + config.block_size, config.n_embd)
        self.tie_weights()
        for index, block in enumerate(self.blocks):
            if not config.latent_attention:
                block.attn = Attention(config, index)
            if isinstance(block.mlp, litgpt.model.LLaMAMoE):
                block.mlp.__class__ = Experts
            if config.dropout:
                for branch in (block.attn, block.mlp):
                    branch.register_forward_hook(functools.partial(_drop_output, config.dropout))

    @property
    def blocks(self) -> Any:  # type: ignore[override]
        return self.transformer.h

    def outline(self) -> Outline:
        config = self.config
        attention_width = config.n_head * config.head_size
        return Outline(config.display_name, list(self.blocks), config.n_embd, attention_width, config.vocab_size)

    def output_layer(self) -> nn.Module:
        return self.lm_head

    def tie_weights(self) -> None:
        if self.config.tie_embeddings:
            head = getattr(self.lm_head, "linear", self.lm_head)
            head.weight = self.transformer.wte.weight

    def forward(
        self,
        idx: Tensor,
        input_pos: Tensor | None = None,
        input_pos_maxp1: int | None = None,
        *,
        head_fn: Callable[[Tensor, Head], Tensor] | None = None,
        sequences: list[np.ndarray] | None = None,
        cached: CachedPass | None = None,
        context_group: Any = None,
    ) -> Tensor:
        """`head_fn(hidden, head)`. Without one, the logits."""
        if head_fn is None and sequences is None:
            with self.transformer.wte.register_forward_hook(lambda _, __, x: self._add_positions(x, input_pos)):
                return super().forward(idx, input_pos, input_pos_maxp1)  # litgpt's, which can use the KV cache
        packing = None if sequences is None else Packing.from_sequences(sequences, idx.device)
        slices = context_group and Slices(context_group, idx.size(1), packing, idx.device)
        with self._recording_routers(takes_aux_loss(self, head_fn)) as routed:
            hidden = self.hidden_states(slices.own(idx) if slices else idx, slices or packing or cached)
        head = self.head()
        if routed:
            logits = torch.stack(routed, dim=1).unflatten(0, (len(idx), -1))
            logits = (slices.whole(logits) if slices else logits).flatten(0, 1).transpose(0, 1)
            head = self._with_load(head, logits, sequences or list(np.arange(idx.numel()).reshape(idx.shape)))
        if slices:
            hidden, head = slices.whole(hidden), dataclasses.replace(head, context_group=context_group)
        return head_fn(hidden, head) if head_fn else head(hidden)

    def hidden_states(self, idx: Tensor, layout: Layout = None) -> Tensor:
        """The head's input. litgpt's `forward` cannot stop there."""
        return self.transformer.ln_f(self.run_blocks(self.embed(idx, layout), range(len(self.blocks)), layout))

    def embed(self, idx: Tensor, layout: Layout) -> Tensor:
        if layout and self.config.latent_attention:
            raise UsageError("latent attention cannot take packed samples, which finetuning and document masks need.")
        x = self._add_positions(self.transformer.wte(idx), layout.positions if layout else None)
        return x * torch.tensor(self.config.n_embd**0.5, dtype=x.dtype) if self.config.scale_embeddings else x

    def run_blocks(self, x: Tensor, indices: range, layout: Layout) -> Tensor:
        select_kernel(x.device, x.dtype)
        rows = layout.positions if layout else slice(x.size(1))
        rope = (self.cos[rows][None], self.sin[rows][None])
        bases = self.config.rope_indices
        for index in indices:
            cos, sin = rope if bases is None else [table[..., bases[index]] for table in rope]
            if self.checkpoints_activations and torch.is_grad_enabled():
                x = checkpoint(self.blocks[index], x, cos, sin, layout, use_reentrant=False)
            else:
                x = self.blocks[index](x, cos, sin, layout)
        return x

    def rope_cache(self, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
        if self.config.yarn_factor:
            return yarn_tables(self.config, self.max_seq_length, device)
        return super().rope_cache(device)

    def head(self) -> Head:
        return Head(self.lm_head, self.config.final_logit_softcapping, self.compiles_loss)

    @contextmanager
    def _recording_routers(self, is_wanted: bool) -> Iterator[list[Tensor]]:
        """Yields a list that gets each layer's router logits."""
        routed: list[Tensor] = []
        with ExitStack() as stack:
            if is_wanted and not self.config.n_expert_groups:
                for mixture in (block.mlp for block in self.blocks if isinstance(block.mlp, Experts)):
                    mixture.routed = routed
                    stack.callback(setattr, mixture, "routed", None)
            yield routed

    def _with_load(self, head: Head, logits: Tensor, samples: list[np.ndarray]) -> Head:
        config = self.config
        head = dataclasses.replace(head, expert_counts=count_choices(logits, config.n_expert_per_token))
        if not config.router_aux_loss_coef:
            return head
        losses = load_balancing_losses(logits, config.n_expert_per_token, samples, config.balance_each_layer)
        return dataclasses.replace(head, aux_loss=config.router_aux_loss_coef * losses)

    def generates_in_batches(self) -> bool:
        return not self.config.latent_attention

    def kv_cache(self) -> KVCache:
        return NativeCache(self)

    def context_length(self) -> int:
        return self.config.block_size

    def _add_positions(self, x: Tensor, positions: Tensor | None) -> Tensor:
        if self.config.learned_positions:
            positions = torch.arange(x.size(1), device=x.device) if positions is None else positions
            x = x + self.transformer.wpe(positions + self.config.position_offset)
        return F.dropout(x, self.config.embedding_dropout, self.training)

    def allocate(self, device: torch.device) -> None:
        super().allocate(device)
        litgpt.model.GPT.reset_parameters(self)  # the rotary tables
        self.tie_weights()

    def is_frozen_matrix(self, name: str, tensor: Tensor) -> bool:
        return not tensor.requires_grad and quantization.applies_to(name, tensor)

    def initial_state(self, seed: int) -> LazyStateDict:
        shapes = {name: tensor.shape for name, tensor in self.state_dict().items()}
        names = [name for name, _ in (*self.named_parameters(), *self.named_buffers()) if name in shapes]
        base, adapter = self.weight_source.weights, self.weight_source.adapter
        if base:
            base.check_shapes({lora.base_name(name): shape for name, shape in shapes.items() if not is_adapter(name)})
            if self.config.tie_embeddings and not base.is_tied():
                raise UsageError(
                    f"train.tie_embeddings is set, but the head and the embedding in {base.folder} differ."
                )
        if adapter:
            adapter.check_shapes({name: shape for name, shape in shapes.items() if is_adapter(name)})

        def read(name: str) -> Tensor:
            if stored := adapter if is_adapter(name) else base:
                return stored.read(lora.base_name(name))
            if base and self.adapter and name.endswith(".lora_rows"):
                return base.read(name.replace(".lora_rows", ".weight"))[sorted(self.adapter.tokens)]
            return self._initialize(name, shapes[name], seed)

        return LazyStateDict(base.folder if base else Path(), {name: shapes[name] for name in names}, read)

    def takes_init_std(self) -> bool:
        return self.config.init_std is None and next(self.parameters()).is_meta and not self.weight_source.weights

    def set_init_std(self, std: float) -> None:
        self.config.init_std = std

    def _initialize(self, name: str, shape: torch.Size, seed: int) -> Tensor:
        """From the seed and the tensor's own name, so that it depends on no other tensor and on no strategy."""
        config = self.config
        if is_adapter(name):
            return lora.initial_factor(name, shape, seed)
        if len(shape) < 2:
            owner = self.get_submodule(name.rpartition(".")[0])
            return torch.full(shape, 0.0 if name.endswith("bias") or getattr(owner, "add_unit_offset", False) else 1.0)
        if config.init_std is None:  # GPT-NeoX's, with the figures that litgpt uses
            std, residual_std = math.sqrt(2 / 5 / config.n_embd), 1 / math.sqrt(config.n_embd) / config.n_layer
        else:  # GPT-2's, which is also Megatron's
            std, residual_std = config.init_std, config.init_std / math.sqrt(2 * config.n_layer)
        generator = torch.Generator().manual_seed(derive_seed(f"{seed} {name}"))
        std = residual_std if name.endswith(".proj.weight") else std
        return torch.empty(shape).normal_(std=std, generator=generator)

    def frozen_head(self) -> Tensor | None:
        """The head's stored weight, unless training can change all its rows."""
        base = self.weight_source.weights
        return base.read("lm_head.weight") if base and self.adapter and not self.adapter.lora.head else None

    def parameter_roles(self) -> dict[str, Role]:
        rows: dict[str, Role] = {"lm_head.lora_rows": "head"}
        rows["transformer.wte.lora_rows"] = "head" if self.config.tie_embeddings else "embeddings"
        roles = super().parameter_roles().items()
        return {name: rows.get(name, "matrices") if is_adapter(name) else role for name, role in roles}

    def enable_activation_checkpointing(self) -> None:
        self.checkpoints_activations = True

    def fuse_layers(self) -> None:
        fuse_layers(self, self.config)

    def apply_tensor_parallel(self, mesh: Any) -> dict[str, Tensor]:
        check_splits(self.config, mesh.size())
        return split_model(self, mesh)

    def check_context_parallel(self, ranks: int, tensor_parallel: int) -> None:
        check_has_slices(self.config, ranks, tensor_parallel)

    def pipeline_stage(self, blocks: range) -> nn.Module:
        check_has_stages(self.config)
        return Stage(self, blocks)

    def active_share(self, name: str, shape: torch.Size) -> float:
        return self.config.n_expert_per_token / self.config.n_expert if ".experts." in name else 1

    def footprint(self, accelerator: str) -> Footprint:
        config = self.config
        norms = 1 if config.shared_attention_norm else 2
        norms += [config.post_attention_norm, config.post_mlp_norm].count(True)
        per_norm = 3 if config.norm_class_name == "RMSNorm" else 2  # its input and output, and litgpt's unscaled output
        replicated = norms * per_norm - (1 if config.parallel_residual else 0) + (2 if config.dropout else 0)
        queries, keys = config.n_head * config.head_size, config.n_query_groups * config.head_size
        attention = 3 * queries + (queries if keys < queries else queries + 2 * keys)
        per_unit = {"GptNeoxMLP": 2, "ReLUMLP": 1}.get(config.mlp_class_name, 4)
        units = (config.moe_intermediate_size or config.intermediate_size) * max(1, config.n_expert_per_token)
        stores_scores = config.attention_logit_softcapping or (config.attention_dropout and accelerator == "cpu")
        return dataclasses.replace(
            super().footprint(accelerator),
            replicated_activations=replicated * config.n_embd,
            split_activations=attention + per_unit * units,
            attention_scores=3 * config.n_head * self.max_seq_length if stores_scores else 0,
        )

    def identity(self) -> dict[str, Any]:
        return self.config.architecture()

    def is_saved(self, name: str) -> bool:
        return self.adapter is None or is_adapter(name)

    def belongs_to_base(self, name: str) -> bool:
        return not is_adapter(name)

    def save_spec(self, directory: Path) -> None:
        self.config.save(directory)  # with the init_std that the run may have set
        self.origin.save(directory)

    def backend_description(self) -> str:
        return f"native{self.origin.description()}"


def _drop_output(probability: float, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return F.dropout(output, probability, module.training)
