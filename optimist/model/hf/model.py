"""Any decoder-only model of transformers as a `CausalLM`."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from args import UsageError
from optimist.causal_lm import Footprint, KVCache, Role
from optimist.interfaces import Head
from optimist.model.adapters import quantization
from optimist.model.adapters.lora import Adapter
from optimist.model.built_in import BuiltInLM, Outline
from optimist.model.cached_attention import CachedPass
from optimist.model.experts import takes_aux_loss
from optimist.model.hf import adapters
from optimist.model.hf.config import quiet
from optimist.model.hf.forward import has_fixed_rotation
from optimist.model.hf.fused_layers import fuse_layers
from optimist.model.hf.kv_cache import working_cache
from optimist.model.hf.network import decoder_blocks, initialized_weights
from optimist.model.hf.probe import Traits, vocabulary
from optimist.model.loading.state_dict import LazyStateDict, WeightSource
from optimist.model.row_caches import many_rows_work
from optimist.model.spec import Origin
from optimist.model.wrapper import WrappedLM


class Spec(Protocol):
    """What the model needs of the `TransformersSpec` that built it, whose module imports this one."""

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


class TransformersLM(WrappedLM, BuiltInLM):
    """Its parameters have transformers' names, or with an adapter peft's.

    Attributes:
        network: The transformers model, with any adapter's layers in it.
        peft_model: With an adapter, peft's view of the network.
    """

    peft_model: Any

    def __init__(self, spec: Spec, length: int, weights: WeightSource, adapter: Adapter | None) -> None:
        super().__init__()
        self.spec = spec
        self.traits = spec.traits
        self.origin = spec.origin
        self.weight_source = weights
        self.adapter = adapter
        network = spec.empty_network()
        self.vocab_size = vocabulary(network)
        self.max_seq_length = length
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

    def outline(self) -> Outline:
        text = self.network.config.get_text_config(decoder=True)
        attention_width = self._width if getattr(text, "num_attention_heads", None) else 0
        return Outline(self.spec.label, self._layers, self._width, attention_width, self.vocab_size)

    def forward(
        self,
        input_ids: Tensor,
        head_fn: Callable[[Tensor, Head], Tensor] | None = None,
        sequences: list[np.ndarray] | None = None,
        cached: CachedPass | None = None,
    ) -> Tensor:
        """`head_fn(hidden, head)`, or without one the logits."""
        traits = self.traits
        with_aux_loss = traits.has_aux_loss and takes_aux_loss(self, head_fn)
        with quiet():
            if cached:
                hidden, load = traits.runner.cached_states(self.network, input_ids, cached), dict[str, Any]()
            else:
                hidden, load = traits.runner.hidden_states(self.network, input_ids, sequences, with_aux_loss)
        head = Head(self.output_layer(), traits.logit_cap, self.compiles_loss, traits.logit_scale, **load)
        return head_fn(hidden, head) if head_fn else head(hidden)

    def fuse_layers(self) -> None:
        fuse_layers(self.network)

    def output_layer(self) -> nn.Module:
        return self.network.get_output_embeddings()

    def generates_in_batches(self) -> bool:
        return self.traits.runner.packs and has_fixed_rotation(self.network) and many_rows_work(self)

    def kv_cache(self) -> KVCache | None:
        return working_cache(self)

    def context_length(self) -> int:
        return self.spec.context_length or self.max_seq_length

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
        """A stack of experts that is quantized is dequantized again for each call of the module that uses it."""
        stacks: dict[tuple[str, str], dict[str, torch.Size]] = defaultdict(dict)
        for name, param in self.named_parameters():
            if self.weight_source.quantize and param.ndim == 3 and self.is_frozen_matrix(name, param):
                owner, _, key = name.rpartition(".")
                caller = self.base_names[name].rpartition(".")[0]
                stacks[caller, owner][key] = param.shape
        super().materialize(seed, device, compute_dtype)
        for (caller, owner), shapes in stacks.items():
            quantization.dequantize_in_forward(
                self.get_submodule(caller), self.get_submodule(owner), shapes, compute_dtype
            )

    def set_quantized(self, name: str, weight: Tensor, method: str, dtype: torch.dtype, device: torch.device) -> None:
        path, _, key = name.rpartition(".")
        layer = self.get_submodule(path)
        if weight.ndim == 3:
            layer.register_parameter(key, quantization.make_stack(weight, method, device))
        else:
            weight = weight.T.contiguous() if self.is_transposed(name) else weight
            super().set_quantized(name, weight, method, dtype, device)

    def is_frozen_matrix(self, name: str, tensor: Tensor) -> bool:
        """Of a block, under an adapter, and used by its own layer alone."""
        is_frozen = self.adapter is not None and name not in self._trained
        return is_frozen and name in self._matrices and self.base_names[name] not in self._read_directly

    def is_transposed(self, name: str) -> bool:
        return isinstance(self.get_submodule(name.rpartition(".")[0]), Conv1D)

    def initial_weights(self, seed: int, is_wanted: Callable[[str], bool] = bool) -> Iterator[tuple[str, Tensor]]:
        if self.weight_source.weights is None:
            return initialized_weights(self.spec.empty_network(), seed)
        return super().initial_weights(seed, is_wanted)

    def initial_state(self, seed: int) -> LazyStateDict:
        """Only of a model that starts from stored weights."""
        base, stored_adapter = self.weight_source.weights, self.weight_source.adapter
        assert base
        base.check_shapes(self.base_shapes)
        self._check_ties(base.read)
        shapes = {name: tensor.shape for name, tensor in self.state_dict().items()}
        if stored_adapter:
            stored_adapter.check_shapes({name: shape for name, shape in shapes.items() if name in self._trained})

        def read(name: str) -> Tensor:
            if stored_adapter and name in stored_adapter.shapes:
                return stored_adapter.read(name)
            if name in self.base_names:
                return base.read(self.base_names[name])
            return adapters.initial_value(name, shapes[name], seed, base, self.adapter)

        names = [name for name, _ in (*self.named_parameters(), *self.named_buffers()) if name in shapes]
        return LazyStateDict(base.folder, {name: shapes[name] for name in names}, read)

    def _check_ties(self, read: Callable[[str], Tensor]) -> None:
        for alias, name in self.network.all_tied_weights_keys.items():
            if {alias, name} <= self.base_shapes.keys() and not read(alias).equal(read(name)):
                raise UsageError(f"train.tie_embeddings is set, but the checkpoint's {alias} and {name} differ.")

    def frozen_head(self) -> Tensor | None:
        """The head's stored weight, unless training changes it."""
        base = self.weight_source.weights
        params = list(self.output_layer().parameters())
        if base is None or any(param.requires_grad and param.ndim > 1 for param in params):
            return None
        return base.read(self.base_names[next(name for name, param in self.named_parameters() if param is params[0])])

    def parameter_roles(self) -> dict[str, Role]:
        """Fused experts in a block that shares parameters are matrices too."""
        roles = super().parameter_roles()
        return roles | {name: "matrices" for name in roles if name in self._matrices}

    def active_share(self, name: str, shape: torch.Size) -> float:
        active_experts = getattr(self.network.config.get_text_config(decoder=True), "num_experts_per_tok", None)
        return min(1, active_experts / shape[0]) if len(shape) == 3 and isinstance(active_experts, int) else 1

    def footprint(self, accelerator: str) -> Footprint:
        usual = super().footprint(accelerator)
        text = self.network.config.get_text_config(decoder=True)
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

    def belongs_to_base(self, name: str) -> bool:
        return name in self.base_names

    def save_spec(self, directory: Path) -> None:
        self.spec.save(directory)

    def backend_description(self) -> str:
        runner = self.traits.runner
        line = f"transformers: {type(self.network).__name__}, with {runner.attention} attention"
        line += self.origin.description()
        return line if runner.packs else f"{line}. Examples of unequal length are padded"
