"""A user's own model: any `nn.Module` from token ids to logits, or a `CausalLM`, that `model_factory` returns."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from args import RunArgs, UsageError
from optim import plugins
from optimist.causal_lm import CausalLM, find_blocks
from optimist.interfaces import Head
from optimist.model.adapters.lora import Adapter
from optimist.model.loading.state_dict import WeightSource
from optimist.model.output_layer import HeadReached, stop_at
from optimist.model.spec import BACKEND_FILE, DEFAULT_LENGTH, ModelSpec
from optimist.model.wrapper import WrappedLM
from optimist.utils import files

PROBE_LENGTH = 8
STAND_IN_VOCABULARY = 512


class ModuleLM(WrappedLM):
    """A module that takes (batch, length) ids, and returns logits: alone, first in a tuple, or as `logits`."""

    def __init__(self, network: nn.Module, length: int) -> None:
        super().__init__()
        blocks = list(find_blocks(network))
        # A list that has an activation in it is one layer's parts.
        self.blocks = blocks if all(list(block.parameters()) for block in blocks) else []
        self.max_seq_length = length
        self.wrap(network)
        self._probe()

    def forward(self, input_ids: Tensor, head_fn: Callable[[Tensor, Head], Tensor] | None = None) -> Tensor:
        if head_fn is None:
            return _logits(self.network(input_ids))
        if not self._ends_in_linear:
            return head_fn(_logits(self.network(input_ids)), Head(nn.Identity()))
        with stop_at(self.output_layer()) as inputs, suppress(HeadReached):
            self.network(input_ids)
        return head_fn(inputs[0], Head(self.output_layer()))

    def output_layer(self) -> nn.Module:
        return self._head[0]

    def description(self) -> str:
        return super().description().replace(type(self).__name__, type(self.network).__name__, 1)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"class": type(self.network).__name__}

    def _probe(self) -> None:
        """Finds the vocabulary and the output layer, and refuses a model that sees the tokens that it must predict."""
        name = type(self.network).__name__
        length = min(PROBE_LENGTH, self.max_seq_length)
        params = list(self.parameters())
        if not params or params[0].is_meta:
            raise UsageError(f"{name} must come with its weights. To build on the meta device, subclass CausalLM.")
        calls: list[tuple[nn.Module, Tensor]] = []
        ids = torch.stack([torch.arange(length) % 2, torch.arange(length) % 2]).to(params[0].device)
        ids[1, -1] = 2
        with ExitStack() as stack:
            for layer in self.network.modules():
                if isinstance(layer, nn.Linear):
                    hook = layer.register_forward_hook(lambda layer, _, output: calls.append((layer, output.clone())))
                    stack.enter_context(hook)
            logits = self._run(ids)
        if logits.shape[:-1] != ids.shape:
            raise UsageError(f"{name} must return logits of shape (batch, length, vocabulary), not {[*logits.shape]}.")
        earlier = logits.detach()[:, :-1]
        if length > 1 and (earlier[0] - earlier[1]).abs().max() > 1e-4 * earlier.abs().max():
            raise UsageError(
                f"{name} is not causal: its logits depend on later tokens. Does its attention lack a mask?"
            )
        self.vocab_size = logits.size(-1)
        self._head = [layer for layer, output in calls if output.shape == logits.shape][-1:] or [nn.Identity()]
        outputs = [output for layer, output in calls if layer is self._head[0]]
        self._ends_in_linear = len(outputs) == 1 and outputs[0].equal(logits)
        trained = [param for param in params if param.requires_grad]
        self.find_unused_parameters = any(
            grad is None for grad in torch.autograd.grad(logits.sum(), trained, allow_unused=True)
        )
        with torch.no_grad():
            self._run(ids.new_zeros(1, self.max_seq_length))

    def _run(self, ids: Tensor) -> Tensor:
        try:
            return _logits(self.network.eval()(ids))
        except Exception as error:
            raise UsageError(
                f"{type(self.network).__name__} fails on ids of shape {[*ids.shape]}: {type(error).__name__}: {error}. "
                "If that is beyond its context, set train.max_seq_length."
            ) from error


def _logits(output: Any) -> Tensor:
    output = getattr(output, "logits", output)
    output = output[0] if isinstance(output, tuple) else output
    if not torch.is_tensor(output):
        raise TypeError(f"it returned a {type(output).__name__}, not logits")
    return output


@dataclass(frozen=True)
class FactorySpec(ModelSpec):
    """The factory gets `arguments`, and `vocab_size` and `max_seq_length` if it takes them."""

    reference: str
    arguments: dict[str, Any]
    seed: int = 0
    backend = "factory"

    @classmethod
    def from_checkpoint(cls, folder: Path, reference: str) -> "FactorySpec":
        stored = files.read_json(folder / BACKEND_FILE) if (folder / BACKEND_FILE).exists() else {}
        return cls(reference, stored.get("arguments", {}))

    @property
    def label(self) -> str:
        return self.reference

    @functools.cached_property
    def _factory(self) -> Callable[..., Any]:
        try:
            factory = plugins.load(self.reference)
        except ValueError as error:
            raise UsageError(f"model_factory: {error}.", "model_factory") from error
        if not callable(factory) or isinstance(factory, nn.Module):
            raise UsageError(f"model_factory: {self.reference} must be a function or a class that returns the model.")
        return factory

    @property
    def _parameters(self) -> Any:
        return inspect.signature(self._factory).parameters

    @functools.cached_property
    def _sample(self) -> CausalLM:
        """For the sizes that the factory does not take."""
        model = self._create(self.with_vocabulary(STAND_IN_VOCABULARY) if "vocab_size" in self._parameters else self, 1)
        if isinstance(model, CausalLM):
            return model
        return ModuleLM(model, getattr(model, "max_seq_length", 1))

    @property
    def context_length(self) -> int | None:
        if "max_seq_length" in self._parameters:
            return self.arguments.get("max_seq_length")
        return getattr(getattr(self._sample, "network", self._sample), "max_seq_length", None)

    @property
    def default_length(self) -> int:
        default = self._parameters["max_seq_length"].default if "max_seq_length" in self._parameters else None
        return default if isinstance(default, int) else DEFAULT_LENGTH

    @property
    def vocab_size(self) -> int | None:
        return self.arguments.get("vocab_size") if "vocab_size" in self._parameters else self._sample.vocab_size

    def for_run(self, args: RunArgs) -> "FactorySpec":
        return dataclasses.replace(self, arguments=self.arguments | (args.model_config or {}), seed=args.seed)

    def with_vocabulary(self, tokens: int, multiple_of: int = 1) -> "FactorySpec":
        if tokens <= (self.vocab_size or 0):
            return self
        if "vocab_size" not in self._parameters:
            raise UsageError(f"the tokenizer has {tokens:,} tokens, so {self.reference} must take a vocab_size.")
        return dataclasses.replace(self, arguments=self.arguments | {"vocab_size": tokens})

    def check_run(self, tensor_parallel: int, ranks: int) -> None:
        """Only the model can tell, once it is built."""

    def check_exportable(self, folder: Path) -> None:
        raise UsageError(f"no other tool has the class of a model of your own. Its state dict is in {folder}.")

    def new_adapter(self, adapter: Adapter) -> tuple["FactorySpec", Adapter]:
        raise UsageError("LoRA cannot adapt a model of your own. Unset lora.r.", "lora.r")

    def build(self, length: int, weights: WeightSource, adapter: Adapter | None = None) -> CausalLM:
        """With its weights, unless the factory builds it on the meta device."""
        model = self._create(self, length)
        model = model if isinstance(model, CausalLM) else ModuleLM(model, length)
        check_model(model)
        if stored := weights.weights:
            stored.check_shapes({name: tensor.shape for name, tensor in model.state_dict().items()})
            if next(model.parameters()).is_meta:
                model.allocate(torch.device("cpu"))
            model.load_state_dict({name: stored.read(name) for name in stored.shapes})
        record = {"backend": self.backend, "factory": self.reference, "arguments": self._arguments(length)}
        model.save_config = functools.partial(_save_config, model.save_config, record)  # type: ignore[method-assign]
        return model

    def _arguments(self, length: int) -> dict[str, Any]:
        return ({"max_seq_length": length} if "max_seq_length" in self._parameters else {}) | self.arguments

    def _create(self, spec: "FactorySpec", length: int) -> nn.Module:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.seed)
            factory = self._factory
            try:
                model = factory(**spec._arguments(length))
            except Exception as error:
                raise UsageError(f"model_factory: {self.reference} raised {type(error).__name__}: {error}") from error
        if not isinstance(model, nn.Module):
            raise UsageError(f"model_factory: {self.reference} returned a {type(model).__name__}, not an nn.Module.")
        return model


def _save_config(save_own: Callable[[Path], None], record: dict[str, Any], folder: Path) -> None:
    save_own(folder)
    files.write_json(folder / BACKEND_FILE, record)


def check_model(model: CausalLM) -> None:
    """For mistakes in a user's model that would otherwise go unseen."""
    name = type(model).__name__
    if not isinstance(model, CausalLM):
        raise UsageError(f"model is a {name}, but must be a subclass of optimist.CausalLM. See also model_factory.")
    if isinstance(model, FSDPModule):
        raise UsageError("an earlier run has sharded this model. Build it again.")
    if missing := [key for key in ("blocks", "vocab_size", "max_seq_length") if not hasattr(model, key)]:
        raise UsageError(f"{name} must set {' and '.join(missing)}.")
    if not set(model.blocks) <= set(model.modules()):
        raise UsageError(f"{name}'s blocks are not its submodules, so they would not be trained. Use nn.ModuleList.")
    if any(key.endswith("_extra_state") for key in model.state_dict()):
        raise UsageError(f"a resumed run would not restore {name}'s extra state. Keep that in a buffer.")
