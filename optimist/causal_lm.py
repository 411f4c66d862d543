"""What the trainer needs of a model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from args import UsageError
from optimist.interfaces import BaseFolder, Batch
from optimist.utils import console, files

WEIGHTS_FILE = "lit_model.pth"
Role = Literal["matrices", "embeddings", "head", "vectors"]
ROLES: tuple[Role, ...] = ("matrices", "embeddings", "head", "vectors")


@dataclass(frozen=True)
class Footprint:
    """The sizes, in elements, that decide how much memory training takes. Activations are per token and block."""

    parameters: int
    trainable: int
    frozen_in_blocks: int
    largest_block: int
    outside_blocks: int
    blocks: int
    width: int
    vocab_size: int
    replicated_activations: int
    """Those that every tensor-parallel rank holds in full."""
    split_activations: int
    """Those that tensor parallelism splits."""
    attention_scores: int = 0
    """Only where attention cannot use a kernel that stores none."""


class KVCache(Protocol):
    def next_logits(self, ids: Tensor, known: int) -> Tensor:
        """Those after a sequence, whose first `known` ids are as in the last call."""

    def clear(self) -> None: ...


@dataclass(frozen=True)
class Extension:
    """How a run has extended the context of its checkpoint. A resumed one has the `identity` that it had before."""

    description: str
    earlier_identity: dict[str, Any] | None


class CausalLM(nn.Module):
    """A model that the trainer can train. A subclass sets the first three attributes and defines `forward`.

    `forward(input_ids, head_fn)` computes the last hidden states and returns `head_fn(hidden, Head(output_layer))`.

    A model may come with its weights, of which rank 0's are used. One that is too large for that is built on the meta
    device, and defines `initial_weights`.

    Attributes:
        blocks: The repeated layers. They are the unit of sharding, compiling and activation checkpointing.
        vocab_size: The rows of the embedding.
        max_seq_length: The longest sequence that it takes.
        supports_packing: Whether `forward` takes `sequences=`, as `Batch` describes them. Otherwise batches are padded.
        find_unused_parameters: Set it if a batch may leave some parameters without a gradient. It is passed to DDP.
        has_exact_kv_cache: Set it to spare `generate` the pass in which it checks the logits of `kv_cache`.
        weights_file: The name of the weights' file in a checkpoint.
    """

    blocks: Sequence[nn.Module] | nn.ModuleList
    vocab_size: int
    max_seq_length: int
    supports_packing = False
    find_unused_parameters = False
    has_exact_kv_cache = False
    weights_file = WEIGHTS_FILE

    # The recipes set these: where the weights that the run started from came from, and what its adapter needs.
    is_pretrained_here = False
    starting_weights: dict[str, str] | None = None
    base_folders: Mapping[str, BaseFolder] = MappingProxyType({})

    extension: Extension | None = None

    has_many_shapes = False
    """The trainer sets it before compiling, if the micro-batches will have more than a few sizes."""

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """For a model on the meta device: each parameter and stored buffer, unsharded, one at a time."""
        raise UsageError(f"{type(self).__name__} is on the meta device, so it must define initial_weights.")

    def takes_init_std(self) -> bool:
        """Whether `set_init_std` would decide its initial weights. A model with a scheme of its own keeps that."""
        return False

    def set_init_std(self, std: float) -> None:
        """Called before `initial_weights`, where the run derives its defaults and `takes_init_std` is true."""
        raise NotImplementedError

    def allocate(self, device: torch.device) -> None:
        """Gives a model on the meta device empty memory. Override it to tie weights or fill unsaved buffers again."""
        self.to_empty(device=device)

    def materialize(self, seed: int, device: torch.device, compute_dtype: torch.dtype) -> None:
        """Gives an unsharded model on the meta device its initial weights. The caller then moves it to `device`."""
        self.allocate(torch.device("cpu"))
        tensors = self.state_dict()
        for name, tensor in self.initial_weights(seed):
            tensors[name].copy_(tensor)

    def parameter_roles(self) -> dict[str, Role]:
        """Each trainable parameter's group. Vectors get no weight decay, and Muon orthogonalizes only matrices."""
        in_blocks = {param for block in self.blocks for param in block.parameters()}
        in_linear_layers = {module.weight for module in self.modules() if isinstance(module, nn.Linear)}
        params = ((name, param) for name, param in self.named_parameters() if param.requires_grad)

        def role_of(name: str, param: Tensor) -> Role:
            owner = self.get_submodule(name.rpartition(".")[0])
            if not is_matrix(owner, name, param):
                return "vectors"
            if param in in_blocks and not isinstance(owner, nn.Embedding):
                return "matrices"
            return "head" if param in in_linear_layers else "embeddings"

        return {name: role_of(name, param) for name, param in params}

    def enable_activation_checkpointing(self) -> None:
        """Called for `train.activation_checkpointing`."""
        if not len(self.blocks):
            raise UsageError("train.activation_checkpointing cannot apply: the model has no blocks in a ModuleList.")
        for block in self.blocks:  # a wrapper module would change the parameters' names
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def compile_blocks(self) -> None:
        """The blocks share one compiled graph, so a deep model compiles as fast as a shallow one."""
        for block in self.blocks:
            # Left to torch, the graph for a size would depend on which sizes came first, and so on resuming.
            block.compile(dynamic=self.has_many_shapes)

    def fuse_layers(self) -> None:
        """Called for fp32 training on a CPU. It may replace layers by faster ones that differ only in rounding."""

    def apply_tensor_parallel(self, mesh: Any) -> dict[str, Tensor]:
        """Splits the layers over a `DeviceMesh`. Returns the new row order of each parameter that it regrouped."""
        raise UsageError(f"tensor_parallel cannot apply: {type(self).__name__} does not define apply_tensor_parallel.")

    def check_context_parallel(self, ranks: int, tensor_parallel: int) -> None:
        """Refuses `context_parallel`, unless `forward` takes `context_group=`. Only the native model's does."""
        raise UsageError("context_parallel needs the native backend. Use strategy fsdp.", "context_parallel")

    def pipeline_stage(self, blocks: range) -> nn.Module:
        """A module that computes those blocks, for `pipeline_parallel`. Only the native model has one."""
        raise UsageError("pipeline_parallel needs the native backend. Use strategy fsdp.", "pipeline_parallel")

    def kv_cache(self) -> KVCache | None:
        """For generating text. Without one, each token runs the whole sequence again."""
        return None

    def context_length(self) -> int:
        """The longest that `max_seq_length` may be set to."""
        return self.max_seq_length

    def generation_settings(self) -> dict[str, Any]:
        """The content of the generation_config.json that it came with."""
        return {}

    def flops(self, batch: Batch) -> float:
        """Of the forward and backward pass, for MFU. By default 6 for each parameter and token."""
        return 6.0 * batch.tokens * _count(self)

    def footprint(self, accelerator: str) -> Footprint:
        """For the memory estimate behind `auto` settings. By default it assumes the activations of a usual block."""
        per_block = [_count(block) for block in self.blocks]
        embeddings = (module.embedding_dim for module in self.modules() if isinstance(module, nn.Embedding))
        width = max(embeddings, default=0)
        return Footprint(
            parameters=_count(self),
            trainable=sum(param.numel() for param in self.parameters() if param.requires_grad),
            frozen_in_blocks=sum(p.numel() for block in self.blocks for p in block.parameters() if not p.requires_grad),
            largest_block=max(per_block, default=0),
            outside_blocks=_count(self) - sum(per_block),
            blocks=len(per_block),
            width=width,
            vocab_size=self.vocab_size,
            replicated_activations=4 * width,
            split_activations=14 * width,
        )

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with its checkpoint, as plain JSON. By default the class and the shapes."""
        shapes = {name: [*param.shape, param.requires_grad] for name, param in self.named_parameters()}
        return {"class": type(self).__name__, "shapes": files.fingerprint(shapes)}

    def is_saved(self, name: str) -> bool:
        """Whether checkpoints hold the tensor of that name. An adapter's leave out the frozen base."""
        return True

    def save_config(self, directory: Path) -> None:
        """Adds to a checkpoint whatever it takes to build the model again."""

    def description(self) -> str:
        """A line for the run summary."""
        return f"{type(self).__name__}: {console.count(_count(self))} parameters"

    def mean_weight(self) -> float | None:
        """The mean absolute value in the matrices that it starts from, if known. It scales the learning rate."""
        return None

    def backend_description(self) -> str | None:
        """Another one, for a model that has several implementations."""
        return None


def find_blocks(model: nn.Module, ignored: Collection[nn.Module] = ()) -> Any:
    """The `ModuleList` or `Sequential` that has the most parameters, or an empty one."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    return max(
        (module for module in lists if module is not model and module not in ignored),
        key=_count,
        default=nn.ModuleList(),
    )


def is_matrix(owner: nn.Module, name: str, param: Tensor) -> bool:
    """Or a stack of matrices. Biases, gains, decay rates and convolution kernels are not, whatever their shape."""
    is_elementwise = name.endswith(("bias", "A_log")) or "Norm" in type(owner).__name__
    return param.ndim in (2, 3) and min(param.shape[-2:]) > 1 and not (is_elementwise or isinstance(owner, nn.Conv1d))


def to_device(ids: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(ids)
    # A copy from pageable memory would wait for the GPU.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _count(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())
