"""Builds a transformers model without memory for its parameters, and initializes it one block at a time."""

import copy
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from optimist.causal_lm import find_blocks
from optimist.model.hf.config import quiet
from optimist.utils.seeds import derive_seed

LARGEST_BUFFER = 1 << 28
LINEAR_LAYERS = (nn.Linear, Conv1D)
OTHER_TOWERS = re.compile("vision|visual|image|audio|projector")


def parameters_on_meta() -> AbstractContextManager[Any]:
    """Unlike `torch.device("meta")`, it leaves buffers real: a model computes some of them only in its constructor."""

    def to_meta(module: nn.Module, name: str, param: nn.Parameter) -> Any:
        return None if param.is_meta else nn.Parameter(param.to("meta"), param.requires_grad)

    return register_module_parameter_registration_hook(to_meta)


class _HugeTensorsOnMeta(TorchFunctionMode):
    """A constructor allocates a parameter before it registers it, and fused experts can exceed a machine's memory."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros, torch.ones, torch.randn):
            on_meta = func(*args, **{**(kwargs or {}), "device": "meta"})
            if on_meta.numel() > LARGEST_BUFFER:
                return on_meta
        return func(*args, **(kwargs or {}))


def empty_network(model_class: Any, config: Any, attention: str) -> Any:
    config = copy.deepcopy(config)
    config._attn_implementation = attention
    if getattr(config, "rescale_every", 0):  # or RWKV would rescale its weights in place whenever it is validated
        config.rescale_every = 0
    with quiet(), parameters_on_meta(), _HugeTensorsOnMeta(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # for a buffer that is drawn at random
        network = model_class(config)
    network.generation_config = transformers.GenerationConfig()  # old config.json files have sampling settings
    return network


def decoder_blocks(network: Any) -> nn.Module:
    """The list of the text decoder's layers."""
    other_towers = {module for name, module in network.named_modules() if OTHER_TOWERS.search(name)}
    return find_blocks(network, other_towers)


def replace_parameters(model: nn.Module, replacements: dict[Any, Tensor]) -> None:
    """Parameters that were shared stay shared."""
    new = {old: nn.Parameter(tensor, old.requires_grad) for old, tensor in replacements.items()}
    for module in model.modules():
        module._parameters.update({name: new[old] for name, old in module._parameters.items() if old in new})


def initialized_weights(network: Any, seed: int) -> Iterator[tuple[str, Tensor]]:
    """The family's own initialization, for an empty network that is used up. Each block has a seed of its own."""
    blocks = list(decoder_blocks(network).children())
    pending = dict.fromkeys(name for name, _ in network.named_parameters())
    prefixes = [f"{name}." for name, module in network.named_modules() if module in blocks]
    for prefix in [*prefixes, ""]:
        names = [name for name in pending if name.startswith(prefix)]
        tensors = _initialize(network, names, derive_seed(f"{seed} {prefix}"))
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            break
        for name, tensor in tensors.items():
            del pending[name]
            yield name, tensor
    if pending:  # the family sets some parameters only in its constructor, so it has to be built in memory
        with quiet(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            network = type(network)(network.config)
        yield from ((name, network.get_parameter(name).detach()) for name in pending)
    stored = network.state_dict().keys()
    yield from ((name, buffer) for name, buffer in network.named_buffers() if name in stored)


def _initialize(network: Any, names: list[str], seed: int) -> dict[str, Tensor]:
    """What the family's initialization leaves out stays NaN."""
    empty = [network.get_parameter(name) for name in names]
    replace_parameters(network, {param: torch.full_like(param, torch.nan, device="cpu") for param in empty})
    for module in _owners_and_ancestors(network, names):
        module._is_hf_initialized = False
    with quiet(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        network.initialize_weights()
    params = {name: network.get_parameter(name) for name in names}
    replace_parameters(network, {param: param.to("meta") for param in params.values()})
    return {name: param.detach() for name, param in params.items()}


def _owners_and_ancestors(network: nn.Module, names: Iterable[str]) -> list[Any]:
    paths = {".".join(name.split(".")[:depth]) for name in names for depth in range(name.count(".") + 1)}
    return [network.get_submodule(path) for path in paths]
