"""Adds an adapter to its base on the transformers backend, one block at a time. peft does the adding."""

import re
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from optimist.model.hf.adapters import import_peft
from optimist.model.hf.config import refusing
from optimist.model.hf.model import TransformersLM
from optimist.model.loading.block_by_block import BlockByBlock, with_stored_weights

_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.default)(?=\.)")


class Merger:
    """It uses up a model on the meta device."""

    def __init__(self, model: TransformersLM) -> None:
        self.model = model

    def read(self, name: str) -> Tensor:
        """By its name in the model without adapters."""
        loader = self._loader
        tensor = self._tensors[name]
        block = loader.block_of.get(tensor)
        if block is not None and block is not loader.current:
            loader.load(block)
            self._merge(block)
        return tensor.detach()

    @cached_property
    def _loader(self) -> BlockByBlock:
        loader = with_stored_weights(self.model)
        in_blocks = {module for block in loader.params_of for module in block.modules()}
        for module in self.model.modules():
            if module not in in_blocks:
                self._merge_layer(module)
        return loader

    @cached_property
    def _tensors(self) -> dict[str, Any]:
        """A module that the adapter trains whole has a copy, which replaces the original."""
        tensors = self.model.state_dict(keep_vars=True)
        names = sorted(tensors, key=lambda name: ".modules_to_save." in name)
        return {_WRAPPERS.sub("", name): tensors[name] for name in names}

    def _merge(self, block: nn.Module) -> None:
        for module in block.modules():
            self._merge_layer(module)

    @torch.no_grad()
    def _merge_layer(self, layer: Any) -> None:
        if isinstance(layer, import_peft().tuners.tuners_utils.BaseTunerLayer):
            layer.merged_adapters.clear()  # its block may have been loaded before
            with refusing("peft cannot merge the adapter"):
                layer.merge()
