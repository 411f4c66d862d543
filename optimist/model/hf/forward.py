"""Runs a transformers model up to its output layer, on samples that are in rows or packed into one."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from optimist.causal_lm import to_device
from optimist.model.attention import select_kernel
from optimist.model.cached_attention import CachedPass
from optimist.model.experts import count_choices, loss_per_sample
from optimist.model.hf.attention import PACKED, packed
from optimist.model.hf.experts import select_experts
from optimist.model.output_layer import HeadReached, stop_at
from optimist.model.packing import Packing


@dataclass(frozen=True)
class Runner:
    """How to run a network.

    Attributes:
        attention: sdpa or eager.
        packs: Whether packed samples stay packed. If not, they are padded for the pass.
    """

    attention: str
    packs: bool = False

    def select_kernels(self, network: Any, device: torch.device, is_packed: bool = False) -> None:
        network.config._attn_implementation = PACKED if is_packed else self.attention
        network.config._experts_implementation = select_experts(device)

    def hidden_states(
        self, network: Any, ids: Tensor, sequences: list[np.ndarray] | None = None, with_aux_loss: bool = False
    ) -> tuple[Tensor, dict[str, Any]]:
        """The output layer's input, laid out like `ids`, and the fields of `Head` that describe the experts' load."""
        has_several = sequences is not None and len(sequences) > 1
        # On a GPU, transformers' own attention would take a dense mask for a window, even over whole rows.
        is_packed = self.packs and (has_several or ids.is_cuda)
        self.select_kernels(network, ids.device, is_packed)
        select_kernel(ids.device, network.get_input_embeddings().weight.dtype)
        options: dict[str, Any] = {"use_cache": False}
        if getattr(network.config, "output_router_logits", False) or with_aux_loss:
            options["output_router_logits"] = with_aux_loss
        packing = None
        with ExitStack() as stack:
            if sequences and has_several:
                packing = Packing.from_sequences(sequences, ids.device, padded=not is_packed)
                stack.enter_context(_rotary_by_sample(network, sequences, is_packed))
                if is_packed:
                    options["position_ids"] = packing.positions[None]
                else:  # padding comes last, where a causal model does not see it
                    ids = ids[0, packing.columns].view(len(sequences), -1)
            if is_packed:
                stack.enter_context(packed(packing, self.attention, packing.longest if packing else ids.size(1)))
                options["attention_mask"] = torch.ones_like(ids)  # or transformers would look for packed samples
            router_logits = stack.enter_context(recording_router_logits(network)) if with_aux_loss else []
            with stop_at(network.get_output_embeddings()) as inputs, suppress(HeadReached):
                network(input_ids=ids, **options)

        hidden = inputs[0]
        load = {}
        if with_aux_loss:
            lengths = [ids.size(1)] * len(ids) if packing is None else map(len, sequences or ())
            rows = [row * ids.size(1) + np.arange(length) for row, length in enumerate(lengths)]
            samples = sequences if is_packed and sequences else rows
            load["aux_loss"] = loss_per_sample(balancing_loss(network), router_logits, samples)
            if top_k := getattr(network, "num_experts_per_tok", None):
                routed = [each.flatten(0, -2) for each in router_logits]
                tokens = to_device(np.concatenate(samples), ids.device)
                load["expert_counts"] = count_choices(torch.stack(routed).index_select(1, tokens), top_k)
        if packing is not None and not is_packed:
            hidden = hidden.flatten(0, 1).index_select(0, packing.slots)[None]
        return hidden, load

    def cached_states(self, network: Any, ids: Tensor, cached: CachedPass) -> Tensor:
        """The output layer's input, in a pass of batched generation."""
        self.select_kernels(network, ids.device, is_packed=True)
        options = {"position_ids": cached.positions[None], "attention_mask": torch.ones_like(ids), "use_cache": False}
        with packed(cached, self.attention), stop_at(network.get_output_embeddings()) as inputs, suppress(HeadReached):
            network(input_ids=ids, **options)
        return inputs[0]


def has_fixed_rotation(network: Any) -> bool:
    """LongRoPE and dynamic scaling follow the longest sequence of a pass, so a row would depend on its batch."""
    kinds = (str(getattr(module, "rope_type", "")) for module in network.modules())
    return not any("longrope" in kind or "dynamic" in kind for kind in kinds)


@contextmanager
def recording_router_logits(network: Any) -> Iterator[list[Tensor]]:
    """transformers does not report those of Granite and DBRX, so there they are taken from the routers."""
    logits: list[Tensor] = []

    def prefer_reported(module: nn.Module, inputs: Any, output: Any) -> None:
        logits[:] = getattr(output, "router_logits", None) or logits

    with ExitStack() as stack:
        for name, module in network.named_modules():
            if name.endswith(".router.layer"):
                stack.enter_context(module.register_forward_hook(lambda *call: logits.append(call[-1])))
            elif type(module).__name__.startswith("Granite") and type(module).__name__.endswith("TopKRouter"):  # 5.17
                stack.enter_context(module.register_forward_hook(lambda *call: logits.append(call[-1][-1])))
        stack.enter_context(network.base_model.register_forward_hook(prefer_reported))
        yield logits


def balancing_loss(network: Any) -> Callable[[tuple[Tensor, ...]], Tensor]:
    """The family's load-balancing loss with its coefficient, as a function of the routers' logits."""
    function = _balancing_function(network)
    names = {"num_experts": "num_experts", "top_k": "num_experts_per_tok"}
    sizes = {name: getattr(network, names[name]) for name in inspect.signature(function).parameters if name in names}
    return lambda logits: aux_loss_coefficient(network) * function(logits, **sizes)


def aux_loss_coefficient(network: Any) -> float:
    """0 for a family for which transformers defines no auxiliary loss."""
    if _balancing_function(network) is None:
        return 0.0
    return getattr(network, "router_aux_loss_coef", None) or getattr(network, "aux_loss_coef", None) or 0.0


def _balancing_function(network: Any) -> Any:
    return getattr(sys.modules[type(network).__module__], "load_balancing_loss_func", None)


def _rotary_by_sample(network: Any, sequences: list[np.ndarray], is_packed: bool) -> ExitStack:
    """LongRoPE picks its factors by the batch's longest sample. This gives each sample the factors it gets alone."""
    stack = ExitStack()
    for module in network.modules():
        if getattr(module, "rope_type", None) == "longrope":
            limit = module.config.rope_parameters["original_max_position_embeddings"]
            is_long = np.array([len(columns) > limit for columns in sequences])
            if is_long.any() and not is_long.all():
                where = is_long[:, None]
                if is_packed:
                    long_columns = np.concatenate([columns for columns in sequences if len(columns) > limit])
                    where = np.isin(np.arange(1 + max(columns.max() for columns in sequences)), long_columns)[None]
                hook = partial(_with_short_factors, limit, torch.from_numpy(where[..., None]))
                stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
    return stack


def _with_short_factors(
    limit: int, is_long: Tensor, module: nn.Module, args: tuple, kwargs: dict[str, Any], long: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
    short = module.forward(args[0], positions.clamp(max=limit - 1))
    return tuple(torch.where(is_long.to(positions.device), *pair) for pair in zip(long, short, strict=True))
