"""Finds out how an architecture behaves, by running a stand-in for it on a few tokens.

The stand-in has the model's real widths, one block of each kind, and random weights that share one small buffer. So a
model of any size is probed in moments, in fp32, before its weights are downloaded.
"""

import copy
import dataclasses
import inspect
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from args import UsageError
from optimist.causal_lm import is_matrix
from optimist.model.hf.config import refusing
from optimist.model.hf.forward import Runner, aux_loss_coefficient, recording_router_logits
from optimist.model.hf.network import LINEAR_LAYERS, decoder_blocks, empty_network, replace_parameters
from optimist.utils import console

SHORT, LONG = 7, 12
TOLERANCE = 1e-3
BUFFER_SIZE = 1 << 22
LARGEST_FULL_PRODUCT = 1 << 18
NARROW_INPUTS = 16
SMALL_CHUNK = 4
_PRODUCTS = (torch.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__)
_LOGIT_CAP_KEYS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


@dataclass(frozen=True)
class Traits:
    """What the probe found.

    Attributes:
        logit_scale: The factor on the output layer's result.
        logit_cap: The soft cap that follows it.
        has_aux_loss: Whether the routers have an auxiliary loss, and its coefficient is above 0.
        bypassed_layers: Linear layers that are never called as such, so an adapter on them would not work.
        layers_read_directly: Those whose weights are used outside their own `forward`, so they cannot be quantized.
        has_unused_parameters: Whether text leaves some without a gradient.
        causal_length: The longest sample on which the model is causal, if that is not all.
        activations: The elements per token that a block keeps for the backward pass.
    """

    runner: Runner
    logit_scale: float
    logit_cap: float | None
    has_aux_loss: bool
    bypassed_layers: frozenset[str]
    layers_read_directly: frozenset[str]
    has_unused_parameters: bool
    activations: int
    causal_length: int | None = None


class _NotCausalError(UsageError):
    pass


def probe(model_class: Any, config: Any) -> Traits:
    """Raises a `UsageError` for an architecture that cannot be trained as a causal language model."""
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True)
    text.layerdrop = text.decoder_layerdrop = 0.0  # a block that is skipped would count as unused
    # A state-space layer works on chunks. Small ones show whether it stays causal from one to the next.
    key = next((key for key in ("chunk_size", "mamba_chunk_size") if isinstance(getattr(text, key, None), int)), None)
    if key is None:
        return _probe_kernels(model_class, config)
    chunk_size = getattr(text, key)
    setattr(text, key, SMALL_CHUNK)
    try:
        return _probe_kernels(model_class, config)
    except UsageError as error:
        setattr(text, key, chunk_size)
        limit = chunk_size if isinstance(error, _NotCausalError) else None
        return dataclasses.replace(_probe_kernels(model_class, config), causal_length=limit)


def _probe_kernels(model_class: Any, config: Any) -> Traits:
    text = config.get_text_config(decoder=True)
    # transformers' sdpa ignores a soft cap on the attention scores.
    has_sdpa = model_class._supports_sdpa and not getattr(text, "attn_logit_softcapping", None)
    attempts = [
        (kernel, shortens) for kernel in ("sdpa", "eager")[0 if has_sdpa else 1 :] for shortens in (True, False)
    ]
    for attempt in attempts[:-1]:
        with suppress(UsageError):
            return _probe(model_class, config, *attempt)
    return _probe(model_class, config, *attempts[-1])


@torch.inference_mode(False)
def _probe(model_class: Any, config: Any, attention: str, shortens: bool) -> Traits:
    name = model_class.__name__
    failure = f"transformers cannot run {name} on text"
    with refusing(failure), torch.random.fork_rng([]), torch.enable_grad(), _NarrowProducts():
        torch.default_generator.manual_seed(0)
        network = empty_network(model_class, config, attention)
        runner = Runner(attention)
        if not isinstance(network.get_output_embeddings(), nn.Linear):
            raise UsageError(f"{name} does not end in one linear layer from hidden states to a vocabulary.")
        paths = {module: path for path, module in network.named_modules()}
        stand_ins = _shorten(network) if shortens else {}
        _fill(network)

        ids = torch.randint(min(5, vocabulary(network) - 1), min(200, vocabulary(network)), (1, LONG))
        (_, few), (trained, many) = (_count_activations(runner, network.train(), ids[:, :n]) for n in (SHORT, LONG))
        called, read = _layer_uses(runner, network, ids)
        with torch.no_grad():
            short, long = (runner.hidden_states(network.eval(), ids[:, :length])[0] for length in (SHORT, LONG))
        if not long.isfinite().all() or long.shape[:2] != ids.shape:
            raise UsageError(f"{name} does not give finite hidden states, one for each token.")
        if not _agree(long[:, :SHORT], short):
            raise _NotCausalError(f"{name} is not causal with this config.json: its outputs depend on later tokens.")

        head = network.get_output_embeddings()
        reached = _leaves(trained)
        reached |= {*head.parameters()}
        layers = [module for module in paths if isinstance(module, LINEAR_LAYERS) and module is not head]
        if reached.isdisjoint(decoder_blocks(network).parameters()):
            raise UsageError(
                f"{name}'s layers run their own backward pass, which DDP, FSDP and adapters cannot follow."
            )
        scale, cap = _logit_transform(network, ids)
        return Traits(
            runner=dataclasses.replace(runner, packs=_can_pack(runner, network, ids, short, long)),
            logit_scale=scale,
            logit_cap=cap,
            has_aux_loss=_has_aux_loss(runner, network, ids),
            bypassed_layers=frozenset(paths[layer] for layer in layers if stand_ins.get(layer, layer) not in called),
            layers_read_directly=frozenset(paths[layer] for layer in layers if stand_ins.get(layer, layer) in read),
            has_unused_parameters=any(p.requires_grad and p not in reached for p in network.parameters()),
            activations=(many - few) // (LONG - SHORT) // max(1, len(list(decoder_blocks(network).children()))),
        )


class _NarrowProducts(TorchFunctionMode):
    """A large matrix product reads only its first few inputs, which is as good for a probe and far quicker."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is nn.functional.embedding:  # it would copy a table whose rows overlap
            return args[1][args[0]]
        is_linear = func is nn.functional.linear
        if (is_linear or func in _PRODUCTS) and len(args) > 1 and args[1].numel() > LARGEST_FULL_PRODUCT:
            x, weight, *bias = args
            inputs = min(x.size(-1), NARROW_INPUTS)
            weight = weight.narrow(-1 if is_linear else -2, 0, inputs)
            return func(x[..., :inputs], weight, *bias, **(kwargs or {})) * (x.size(-1) / inputs) ** 0.5
        return func(*args, **(kwargs or {}))


def vocabulary(network: Any) -> int:
    return network.get_output_embeddings().out_features


def _parameter_owners(network: nn.Module) -> list[tuple[str, tuple[nn.Module, str]]]:
    parts = ((name, *name.rpartition(".")[::2]) for name, _ in network.named_parameters())
    return [(name, (network.get_submodule(path), key)) for name, path, key in parts]


def _shorten(network: Any) -> dict[nn.Module, nn.Module]:
    """Keeps the first block of each kind. Returns, for each module that it removed, the one that stands for it."""
    blocks: Any = decoder_blocks(network)
    layer_types = getattr(network.config.get_text_config(decoder=True), "layer_types", None) or ()
    kept: dict[tuple[str, Any], nn.Module] = {}
    stand_ins: dict[nn.Module, nn.Module] = {}
    for index, block in enumerate(blocks):
        kind = (repr(block), layer_types[index] if index < len(layer_types) else None)
        stand_ins |= dict(zip(block.modules(), kept.setdefault(kind, block).modules(), strict=True))
    del blocks[:]
    blocks.extend(kept.values())
    return stand_ins


def _fill(network: Any) -> None:
    noise = torch.randn(2 * BUFFER_SIZE) * network.get_output_embeddings().in_features ** -0.5
    tensors = {}
    for name, (owner, key) in _parameter_owners(network):
        param = getattr(owner, key)
        start = int(torch.randint(BUFFER_SIZE // 2, ()))
        if not is_matrix(owner, name, param) and param.numel() <= BUFFER_SIZE:
            tensors[param] = 0.1 * torch.randn(param.shape) + (0.0 if name.endswith("bias") else 1.0)
        elif param.numel() <= BUFFER_SIZE:
            tensors[param] = noise[start : start + param.numel()].view(param.shape)
        else:  # its rows overlap
            tensors[param] = noise.as_strided(param.shape, [1] * param.ndim, start)
    replace_parameters(network, tensors)


def _count_activations(runner: Runner, network: Any, ids: Tensor) -> tuple[Tensor, int]:
    """The hidden states, and the number of elements that are kept for the backward pass."""
    saved: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda packed: packed):
        hidden, _ = runner.hidden_states(network, ids)
    return hidden, sum(tensor.untyped_storage().nbytes() for tensor in saved.values()) // 4


class _WatchedParameters(dict):
    """A layer's `_parameters`, which counts how often the weight is looked up."""

    reads = 0

    def __getitem__(self, name: str) -> Any:
        self.reads += name == "weight"
        return super().__getitem__(name)


@torch.no_grad()
def _layer_uses(runner: Runner, network: Any, ids: Tensor) -> tuple[set[nn.Module], set[nn.Module]]:
    """The linear layers that are called, and those whose weight is read more often than that."""
    layers: list[Any] = [module for module in network.modules() if isinstance(module, LINEAR_LAYERS)]
    calls: Counter[nn.Module] = Counter()

    def count_call(layer: Any, inputs: Any, output: Any) -> None:
        # A subclass may use its weight as several matrices, as DeepSeek-V4's grouped projection does.
        if not (isinstance(layer, nn.Linear) and torch.is_tensor(output) and output.size(-1) != layer.out_features):
            calls[layer] += 1

    with ExitStack() as stack:
        for layer in layers:
            layer._parameters = _WatchedParameters(layer._parameters)
            stack.enter_context(layer.register_forward_hook(count_call))
        runner.hidden_states(network, ids)
    return set(calls), {layer for layer in layers if layer._parameters.reads > calls[layer]}


def _leaves(output: Tensor) -> set[Tensor]:
    seen: set[Any] = set()
    pending = [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _agree(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).abs().max() <= TOLERANCE * other.abs().max())


@torch.no_grad()
def _logit_transform(network: Any, ids: Tensor) -> tuple[float, float | None]:
    """Hands the model known values as its output layer's result, and reads what it makes of them."""
    head = network.get_output_embeddings()
    text = network.config.get_text_config(decoder=True)
    known = torch.linspace(-60, 60, head.out_features, dtype=torch.float64)
    known[0] = 2**-20  # too small for a cap to bend
    head.forward = lambda hidden: known.expand(*hidden.shape[:-1], -1).clone()
    logits = network(input_ids=ids, use_cache=False).logits[0, -1].double()
    del head.forward
    scale = float(f"{logits[0] / known[0]:.7g}")
    for cap in (None, *(getattr(text, key, None) for key in _LOGIT_CAP_KEYS)):
        expected = cap * (scale * known / cap).tanh() if cap else scale * known
        if logits.shape == known.shape and torch.allclose(logits, expected, rtol=1e-5, atol=1e-6):
            return scale, cap
    raise UsageError(f"{type(network).__name__} changes its logits by more than a scale and a soft cap.")


@torch.no_grad()
def _can_pack(runner: Runner, network: Any, ids: Tensor, short: Tensor, long: Tensor) -> bool:
    """Attention must be all that mixes tokens, and `position_ids` all that tells positions."""
    text = network.config.get_text_config(decoder=True)
    # These scale queries by their column, which only a row of thousands of tokens would show.
    reads_columns = getattr(text, "attn_temperature_tuning", False) or "llama_4_scaling_beta" in str(text)
    has_other_layers = set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS
    is_recurrent = getattr(network, "_is_stateful", False)  # later versions have only the layer types
    is_recurrent = is_recurrent or any(isinstance(module, nn.Conv1d) for module in network.modules())
    takes_positions = "position_ids" in inspect.signature(network.forward).parameters
    if reads_columns or has_other_layers or is_recurrent or not takes_positions:
        return False
    row = torch.cat([ids, ids[:, :SHORT]], dim=1)
    sequences = [np.arange(LONG), LONG + np.arange(SHORT)]
    with suppress(Exception):  # a model that reads its mask itself fails on the packed one
        hidden, _ = Runner(runner.attention, packs=True).hidden_states(network, row, sequences)
        return _agree(hidden, torch.cat([long, short], dim=1))
    return False


@torch.no_grad()
def _has_aux_loss(runner: Runner, network: Any, ids: Tensor) -> bool:
    if not (aux_loss_coefficient(network) and has_experts(network)):
        return False
    runner.select_kernels(network, ids.device)
    with recording_router_logits(network) as router_logits:
        output = network(input_ids=ids, use_cache=False, output_router_logits=True, logits_to_keep=1)
    if not router_logits:
        console.warn(f"{type(network).__name__} reports no router logits, so it trains without its auxiliary loss.")
        return False
    ours = runner.hidden_states(network, ids, with_aux_loss=True)[1].get("aux_loss")
    if ours is None or (output.router_logits and not _agree(ours, aux_loss_coefficient(network) * output.aux_loss)):
        raise UsageError(f"the auxiliary loss of {type(network).__name__} cannot be computed for each sample.")
    return True


def has_experts(network: nn.Module) -> bool:
    return any("expert" in name or "router" in name for name, _ in network.named_parameters())
