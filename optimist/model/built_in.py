"""What the models of the native and the transformers backend share."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optimist.causal_lm import WEIGHTS_FILE, CausalLM
from optimist.interfaces import Batch
from optimist.model.adapters import quantization
from optimist.model.adapters.lora import Adapter
from optimist.model.loading.state_dict import ADAPTER_WEIGHTS_FILE, LazyStateDict, WeightSource
from optimist.model.spec import Origin
from optimist.utils import console

_IN_A_BLOCK = re.compile(r"\.\d+\.")


class Outline(NamedTuple):
    """A model's name and sizes. `attention_width` is that of a layer's queries, over all heads."""

    label: str
    layers: list[nn.Module]
    width: int
    attention_width: int
    vocab_size: int


class BuiltInLM(CausalLM):
    """It is built on the meta device, takes its weights from `weight_source`, and may have an adapter."""

    supports_packing = True

    def __init__(self) -> None:
        super().__init__()
        self.weight_source = WeightSource()
        self.origin = Origin()
        self.adapter: Adapter | None = None
        self.compiles_loss = False

    def outline(self) -> Outline:
        raise NotImplementedError

    def output_layer(self) -> nn.Module:
        raise NotImplementedError

    def belongs_to_base(self, name: str) -> bool:
        """Whether the model has that parameter without its adapter too."""
        raise NotImplementedError

    def is_frozen_matrix(self, name: str, tensor: Tensor) -> bool:
        """Whether that tensor of its own may be stored in fewer bits."""
        raise NotImplementedError

    def active_share(self, name: str, shape: torch.Size) -> float:
        """Of the tokens that use that parameter. It is below 1 for experts."""
        raise NotImplementedError

    def initial_state(self, seed: int) -> LazyStateDict:
        """`initial_weights`, in any order."""
        raise NotImplementedError

    def initial_weights(self, seed: int, is_wanted: Callable[[str], bool] = bool) -> Iterator[tuple[str, Tensor]]:
        state = self.initial_state(seed)
        return ((name, state.read(name)) for name in filter(is_wanted, state.shapes))

    def is_transposed(self, name: str) -> bool:
        """Whether that matrix has a row for each input, as GPT-2's have in transformers."""
        return False

    def generates_in_batches(self) -> bool:
        """Whether `forward` takes a `CachedPass` as `cached=`."""
        raise NotImplementedError

    def save_spec(self, directory: Path) -> None:
        raise NotImplementedError

    @property
    def weights_file(self) -> str:  # type: ignore[override]
        return ADAPTER_WEIGHTS_FILE if self.adapter else WEIGHTS_FILE

    def materialize(self, seed: int, device: torch.device, compute_dtype: torch.dtype) -> None:
        """The blocks' frozen matrices are cast to `compute_dtype`, or quantized, one by one: never are all in fp32."""
        self.allocate(torch.device("cpu"))
        tensors = self.state_dict(keep_vars=True)
        for name, tensor in self.initial_weights(seed):
            if not self.is_frozen_matrix(name, tensors[name]):
                tensors[name].data.copy_(tensor)
            elif self.weight_source.quantize:
                self.set_quantized(name, tensor, self.weight_source.quantize, compute_dtype, device)
            else:
                tensors[name].data = tensor.to(compute_dtype, copy=True)
        self.weight_source = self.weight_source.released()

    def set_quantized(self, name: str, weight: Tensor, method: str, dtype: torch.dtype, device: torch.device) -> None:
        path = name.rpartition(".")[0]
        layer: Any = self.get_submodule(path)
        self.set_submodule(path, quantization.make_linear(weight, layer.bias, method, dtype, device))

    def compile_blocks(self) -> None:
        super().compile_blocks()
        self.compiles_loss = True

    def generation_settings(self) -> dict[str, Any]:
        return self.origin.generation

    def flops(self, batch: Batch) -> float:
        """Counted as PaLM's MFU is: 6 for each weight used (4 if it is frozen), and full attention in every layer."""
        blocks, attention, head = self._flop_rates
        squares = sum(len(sequence) ** 2 for sequence in batch.sequences or batch.inputs)
        head_rows = batch.target_count() if batch.sequences else batch.tokens  # packed prompts skip the head
        return blocks * batch.tokens + attention * squares + head * head_rows

    @functools.cached_property
    def _flop_rates(self) -> tuple[float, int, float]:
        """Of the blocks for a token, of attention for a pair of tokens, and of the head for a row."""

        def per_token(name: str, param: Tensor) -> float:
            shape = getattr(param, "quant_state", param).shape  # a 4-bit matrix is stored flat, two values to a byte
            return (6 if param.requires_grad else 4) * math.prod(shape) * self.active_share(name, shape)

        def total(modules: Iterable[nn.Module]) -> float:
            return sum(per_token(name, param) for module in modules for name, param in module.named_parameters())

        outline = self.outline()
        return total(outline.layers), 12 * len(outline.layers) * outline.attention_width, total([self.output_layer()])

    def save_config(self, directory: Path) -> None:
        self.save_spec(directory)
        if self.adapter:
            self.adapter.save(directory)

    def mean_weight(self) -> float | None:
        """Of the blocks. It does not depend on which matrices a backend fuses."""
        weights = self.weight_source.weights
        if weights is None:
            return None
        sizes = {
            name: shape.numel() for name, shape in weights.shapes.items() if len(shape) > 1 and _IN_A_BLOCK.search(name)
        }
        return sum(float(weights.read(name).abs().sum(dtype=torch.float64)) for name in sizes) / max(
            1, sum(sizes.values())
        )

    def idle_parameters(self) -> int:
        """Those in the experts that a token does not use."""
        in_blocks = (each for layer in self.outline().layers for each in layer.named_parameters())
        return round(sum(param.numel() * (1 - self.active_share(name, param.shape)) for name, param in in_blocks))

    def description(self) -> str:
        outline = self.outline()
        sizes = {name: param.numel() for name, param in self.named_parameters()}
        base = sum(size for name, size in sizes.items() if self.belongs_to_base(name))
        adapters = sum(sizes.values()) - base
        idle = self.idle_parameters()
        active = f" ({console.count(base - idle)} active)" if idle and not adapters else ""
        line = (
            f"{outline.label}: {console.count(base)} parameters{active}, {console.plural(len(outline.layers), 'layer')}"
        )
        line += f" of width {outline.width:,}, a vocabulary of {outline.vocab_size:,}"
        if adapters:
            line += f", frozen, with adapters of {console.count(adapters)}"
        if self.weight_source.quantize:
            line += f", its blocks in {self.weight_source.quantize}"
        return line
