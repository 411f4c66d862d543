"""Any decoder-only model of transformers as a `CausalLM`."""

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from args import UsageError
from optimist.causal_lm import WEIGHTS_FILE, Footprint, KVCache, Role
from optimist.interfaces import Batch, Head
from optimist.model.adapters import quantization
from optimist.model.adapters.lora import Adapter
from optimist.model.hf import adapters
from optimist.model.hf.config import quiet
from optimist.model.hf.fused_layers import fuse_layers
from optimist.model.hf.kv_cache import working_cache
from optimist.model.hf.network import decoder_blocks, initialized_weights
from optimist.model.hf.probe import Traits, vocabulary
from optimist.model.loading.state_dict import ADAPTER_WEIGHTS_FILE, WeightSource
from optimist.model.spec import Origin
from optimist.model.wrapper import WrappedLM
from optimist.utils import console


class Spec(Protocol):
    """What the model needs of the `TransformersSpec` that built it."""

    @property
    def label(self) -> str: ...
    @property
    def traits(self) -> Traits: ...
    @property
    def origin(self) -> Origin: ...
    @property
    def context_length(self) -> int | None: ...
    def empty_network(self) -> Any: ...
    def architecture(self) -> dict[str, Any]: ...
    def save(self, folder: Path) -> None: ...


class TransformersLM(WrappedLM):
    """Its parameters have transformers' names, or with an adapter peft's.

    Attributes:
        network: The transformers model, with any adapter's layers in it.
        peft_model: With an adapter, peft's view of the network.
    """

    supports_packing = True
    peft_model: Any

    def __init__(self, spec: Spec, length: int, weights: WeightSource, adapter: Adapter | None) -> None:
        super().__init__()
        self.spec, self.traits, self.weight_source, self.adapter = spec, spec.traits, weights, adapter
        network = spec.empty_network()
        self.vocab_size, self.max_seq_length, self.compiles_loss = vocabulary(network), length, False
        self._width = network.get_input_embeddings().weight.size(-1)
        self.base_shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
        self._select_blocks(network)
        # An expert that is a module of its own gets no gradient from a batch that skips it.
        has_expert_modules = any(".experts.0." in name for name in self.base_shapes)
        self.find_unused_parameters = self.traits.has_unused_parameters or has_expert_modules

        base_names = {tensor: name for name, tensor in (*network.named_parameters(), *network.named_buffers())}
        linear_layers = adapters.block_layers(network, self.traits.bypassed_layers)
        experts = adapters.fused_experts(network)
        vars(self)["peft_model"] = adapters.inject(network, adapter) if adapter else None  # not as a submodule
        self.wrap(network)

        tensors = dict((*self.named_parameters(), *self.named_buffers()))
        self.base_names = {name: base_names[tensor] for name, tensor in tensors.items() if tensor in base_names}
        """Each base tensor's name in the network without adapters."""
        self._matrices = {name for name, base in self.base_names.items() if base in linear_layers or base in experts}
        self._read_directly = {f"{path}.weight" for path in self.traits.layers_read_directly}
        self._trained = {name for name, param in self.named_parameters() if param.requires_grad}
        self._trained |= set(weights.adapter.shapes) if weights.adapter else set()

    def _select_blocks(self, network: Any) -> None:
        """FSDP needs each parameter in one unit, so blocks that share some stay in the root's."""
        self._layers = list(decoder_blocks(network).children())
        uses = Counter(param for block in self._layers for param in block.parameters())
        self.blocks = [block for block in self._layers if all(uses[param] == 1 for param in block.parameters())]

    @property
    def weights_file(self) -> str:  # type: ignore[override]
        return ADAPTER_WEIGHTS_FILE if self.adapter else WEIGHTS_FILE

    def forward(
        self,
        input_ids: Tensor,
        head_fn: Callable[[Tensor, Head], Tensor] | None = None,
        sequences: list[np.ndarray] | None = None,
    ) -> Tensor:
        """`head_fn(hidden, head)`, or without one the logits."""
        traits, with_aux_loss = self.traits, self.training and self.traits.has_aux_loss
        with quiet():
            hidden, aux_loss = traits.runner.hidden_states(self.network, input_ids, sequences, with_aux_loss)
        head = Head(self.output_layer(), traits.logit_cap, self.compiles_loss, traits.logit_scale, aux_loss)
        return head_fn(hidden, head) if head_fn else head(hidden)

    def fuse_layers(self) -> None:
        fuse_layers(self.network)

    def output_layer(self) -> nn.Module:
        return self.network.get_output_embeddings()

    def kv_cache(self) -> KVCache | None:
        return working_cache(self)

    def context_length(self) -> int:
        return self.spec.context_length or self.max_seq_length

    def generation_settings(self) -> dict[str, Any]:
        return self.spec.origin.generation

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TransformersLM":
        """Rotary frequencies stay in fp32, as in `from_pretrained`. In 16 bits, distant positions would be wrong."""
        frequencies = {name: buffer for name, buffer in self.named_buffers() if "inv_freq" in name}
        super()._apply(fn, recurse)
        for name, buffer in frequencies.items():
            path, _, key = name.rpartition(".")
            setattr(self.get_submodule(path), key, buffer.to(self.get_buffer(name).device))
        return self

    def allocate(self, device: torch.device) -> None:
        first_names: dict[Tensor, str] = {}
        params = self.named_parameters(remove_duplicate=False)
        aliases = {name: first_names.setdefault(param, name) for name, param in params}
        self._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device))
        for alias, name in aliases.items():
            if alias != name:
                path, _, key = alias.rpartition(".")
                setattr(self.get_submodule(path), key, self.get_parameter(name))

    def materialize(self, seed: int, device: torch.device, compute_dtype: torch.dtype) -> None:
        """The blocks' frozen matrices are cast to `compute_dtype`, or quantized, one by one: never are all in fp32."""
        self.allocate(torch.device("cpu"))
        tensors, method = self.state_dict(keep_vars=True), self.weight_source.quantize
        stacks: dict[tuple[nn.Module, nn.Module], dict[str, torch.Size]] = defaultdict(dict)
        for name, tensor in self.initial_weights(seed):
            path, _, key = name.rpartition(".")
            layer: Any = self.get_submodule(path)
            if not self.is_frozen_matrix(name):
                tensors[name].data.copy_(tensor)
            elif method is None:
                tensors[name].data = tensor.to(compute_dtype, copy=True)
            elif tensor.ndim == 3:
                layer.register_parameter(key, quantization.make_stack(tensor, method, device))
                stacks[self.get_submodule(self.base_names[name].rpartition(".")[0]), layer][key] = tensor.shape
            else:
                weight = tensor.T.contiguous() if isinstance(layer, Conv1D) else tensor
                self.set_submodule(path, quantization.make_linear(weight, layer.bias, method, compute_dtype, device))
        for (caller, owner), shapes in stacks.items():
            quantization.dequantize_in_forward(caller, owner, shapes, compute_dtype)
        self.weight_source = self.weight_source.released()

    def is_frozen_matrix(self, name: str) -> bool:
        """Of a block, under an adapter, and used by its own layer alone. So it may be stored in fewer bits."""
        is_frozen = self.adapter is not None and name not in self._trained
        return is_frozen and name in self._matrices and self.base_names[name] not in self._read_directly

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        base, stored_adapter = self.weight_source.weights, self.weight_source.adapter
        if base is None:
            yield from initialized_weights(self.spec.empty_network(), seed)
            return
        base.check_shapes(self.base_shapes)
        self._check_ties(base.read)
        shapes = {name: tensor.shape for name, tensor in self.state_dict().items()}
        if stored_adapter:
            stored_adapter.check_shapes({name: shape for name, shape in shapes.items() if name in self._trained})
        for name in [name for name, _ in (*self.named_parameters(), *self.named_buffers()) if name in shapes]:
            if stored_adapter and name in stored_adapter.shapes:
                yield name, stored_adapter.read(name)
            elif name in self.base_names:
                yield name, base.read(self.base_names[name])
            else:
                yield name, adapters.initial_value(name, shapes[name], seed, base, self.adapter)

    def _check_ties(self, read: Callable[[str], Tensor]) -> None:
        for alias, name in self.network.all_tied_weights_keys.items():
            if {alias, name} <= self.base_shapes.keys() and not read(alias).equal(read(name)):
                raise UsageError(f"train.tie_embeddings is set, but the checkpoint's {alias} and {name} differ.")

    def frozen_head(self) -> Tensor | None:
        """The head's stored weight, unless training changes it."""
        base, params = self.weight_source.weights, list(self.output_layer().parameters())
        if base is None or any(param.requires_grad and param.ndim > 1 for param in params):
            return None
        return base.read(self.base_names[next(name for name, param in self.named_parameters() if param is params[0])])

    def parameter_roles(self) -> dict[str, Role]:
        """Fused experts in a block that shares parameters are matrices too."""
        roles = super().parameter_roles()
        return roles | {name: "matrices" for name in roles if name in self._matrices}

    def compile_blocks(self) -> None:
        super().compile_blocks()
        self.compiles_loss = True

    def flops(self, batch: Batch) -> float:
        """As for the native model. Every layer counts as full attention."""
        text, (blocks, head) = self.network.config.get_text_config(decoder=True), self._flops_of_blocks_and_head
        width = self._width if getattr(text, "num_attention_heads", None) else 0
        squares = sum(len(sequence) ** 2 for sequence in batch.sequences or batch.inputs)
        head_rows = batch.target_count() if batch.sequences else batch.tokens
        return blocks * batch.tokens + 12 * len(self._layers) * width * squares + head * head_rows

    @functools.cached_property
    def _flops_of_blocks_and_head(self) -> tuple[float, float]:
        active_experts = getattr(self.network.config.get_text_config(decoder=True), "num_experts_per_tok", None)

        def per_token(param: Tensor) -> float:
            shape = getattr(param, "quant_state", param).shape
            share = min(1, active_experts / shape[0]) if len(shape) == 3 and isinstance(active_experts, int) else 1
            return (6 if param.requires_grad else 4) * math.prod(shape) * share

        blocks = sum(per_token(param) for block in self._layers for param in block.parameters())
        return blocks, sum(map(per_token, self.network.get_output_embeddings().parameters()))

    def footprint(self, accelerator: str) -> Footprint:
        usual, text = super().footprint(accelerator), self.network.config.get_text_config(decoder=True)
        heads = getattr(text, "num_attention_heads", 0) if self.traits.runner.attention == "eager" else 0
        return dataclasses.replace(
            usual,
            split_activations=max(usual.split_activations, self.traits.activations - usual.replicated_activations),
            attention_scores=3 * heads * self.max_seq_length if isinstance(heads, int) else 0,
        )

    def identity(self) -> dict[str, Any]:
        return self.spec.architecture()

    def is_saved(self, name: str) -> bool:
        return self.adapter is None or name in self._trained

    def save_config(self, directory: Path) -> None:
        self.spec.save(directory)
        if self.adapter:
            self.adapter.save(directory)

    def description(self) -> str:
        sizes = {name: param.numel() for name, param in self.named_parameters()}
        base = sum(size for name, size in sizes.items() if name in self.base_names)
        line = f"{self.spec.label}: {console.count(base)} parameters, {console.plural(len(self._layers), 'layer')}"
        line += f" of width {self._width:,}, a vocabulary of {self.vocab_size:,}"
        if self.adapter:
            line += f", frozen, with adapters of {console.count(sum(sizes.values()) - base)}"
        if self.weight_source.quantize:
            line += f", its blocks in {self.weight_source.quantize}"
        return line

    def backend_description(self) -> str:
        runner = self.traits.runner
        line = f"transformers: {type(self.network).__name__}, with {runner.attention} attention"
        line += self.spec.origin.description()
        return line if runner.packs else f"{line}. Examples of unequal length are padded"
