"""Runs or merges a model of any size in fp32, with the weights of only one block in memory at a time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from optimist.model.adapters import quantization
from optimist.model.built_in import BuiltInLM
from optimist.model.loading.state_dict import LazyStateDict, as_lazy


class BlockByBlock:
    """Each block gets its parameters when it is called. Until then they are NaN, so that any other use of them shows.

    What is shared or outside the blocks is read at once. Leaving it as a context frees all the weights.
    """

    def __init__(self, model: nn.Module, weights: LazyStateDict) -> None:
        self.read, shapes = weights.read, weights.shapes
        self.names = {param: name for name, param in model.named_parameters()}
        uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
        self.params_of = {
            block: [param for param in block.parameters() if uses[param] == 1] for block in _blocks(model)
        }
        self.block_of = {param: block for block, params in self.params_of.items() for param in params}
        self.current: nn.Module | None = None
        for param, name in self.names.items():
            param.data = _placeholder(shapes[name]) if param in self.block_of else self._read(param)
        for block in self.params_of:
            block.register_forward_pre_hook(lambda block, _: self.load(block))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        for param in self.names:  # its hooks make a cycle, which only a later collection would free
            param.data = _placeholder(param.shape)

    def load(self, block: nn.Module) -> None:
        for param in self.params_of[self.current] if self.current is not None else ():
            param.data = _placeholder(param.shape)
        self.current = block
        for param in self.params_of[block]:
            param.data = self._read(param)

    def _read(self, param: nn.Parameter) -> Tensor:
        tensor = self.read(self.names[param])
        return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def with_stored_weights(model: BuiltInLM) -> BlockByBlock:
    """For one of ours, on the meta device. The matrices of a 4-bit base are rounded as they were in training."""
    weights, method = model.initial_state(0), model.weight_source.quantize
    params = dict(model.named_parameters())
    rounded = {
        name: model.is_transposed(name) for name in params if method and model.is_frozen_matrix(name, params[name])
    }

    def read(name: str) -> Tensor:
        tensor = weights.read(name)
        if not method or name not in rounded:
            return tensor
        if rounded[name]:
            return quantization.fake_quantize(tensor.T.contiguous(), method).T.contiguous()
        return quantization.fake_quantize(tensor, method)

    for param in params.values():
        param.data = param.data.new_empty(0)
    model.allocate(torch.device("cpu"))
    for name in weights.shapes.keys() - params.keys():
        model.get_buffer(name).copy_(weights.read(name))
    return BlockByBlock(model.eval(), replace(weights, read=read))


def with_mapped_weights(model: nn.Module) -> BlockByBlock:
    """For another tool's model, whose parameters it has mapped from their files."""
    weights = as_lazy(Path(), {name: param.data for name, param in model.named_parameters()})
    return BlockByBlock(model.eval(), weights)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists."""
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        yield from [child] if is_block else _blocks(child)


def _placeholder(shape: torch.Size) -> Tensor:
    return torch.tensor(torch.nan).expand(shape)
