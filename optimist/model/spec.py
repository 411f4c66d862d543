"""What defines a model before it is built, on any backend, and what it keeps from the model that it came from."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from args import RunArgs, UsageError
from optimist.causal_lm import CausalLM
from optimist.model.adapters.lora import Adapter
from optimist.model.loading.state_dict import LazyStateDict, WeightSource
from optimist.model.native.config import SOURCE_CONFIG_FILE
from optimist.storage import hub
from optimist.utils import files

BACKEND_FILE = "backend.json"
SOURCE_GENERATION_FILE = "source_generation_config.json"
GENERATION_FILE = "generation_config.json"
ORIGIN_FILE = "origin.json"
DEFAULT_LENGTH = 2048  # for a model without a limit


@dataclass(frozen=True)
class Origin:
    """The model that a run started from. Checkpoints carry it along, for exporting.

    Attributes:
        name: A folder, or a Hugging Face name with the commit that was used.
        config: Its config.json.
        generation: Its generation_config.json.
        is_pretrained_here: Whether it goes back to one of Optimist's runs from random weights.
    """

    name: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)
    is_pretrained_here: bool = False

    @classmethod
    def from_checkpoint(cls, folder: Path) -> "Origin":
        def first(*names: str) -> dict[str, Any]:
            return next((files.read_json(folder / name) for name in names if (folder / name).exists()), {})

        config = first(SOURCE_CONFIG_FILE, "config.json")
        generation = first(SOURCE_GENERATION_FILE, GENERATION_FILE)
        stored = first(ORIGIN_FILE)
        return cls(stored.get("model"), config, generation, stored.get("pretrained_here", False))

    def description(self) -> str:
        """For a model from the Hub, the end of a line of the run summary."""
        repository, commit = hub.split_revision(self.name or "")
        return f", from {repository} at commit {commit[:12]}" if commit and not Path(repository).is_absolute() else ""

    def save(self, folder: Path) -> None:
        stored = {SOURCE_CONFIG_FILE: self.config, SOURCE_GENERATION_FILE: self.generation}
        own = {"model": self.name, "pretrained_here": self.is_pretrained_here}
        stored[ORIGIN_FILE] = {key: value for key, value in own.items() if value}
        for name, content in stored.items():
            if content:
                files.write_json(folder / name, content)


class Rotation(NamedTuple):
    """A rotary embedding's base, and with YaRN the factor by which it extends the original context."""

    base: float
    yarn_factor: float | None = None
    yarn_context: int | None = None


@dataclass(frozen=True)
class ModelSpec(ABC):
    """A model before it is built. Each backend has a subclass, and `loading/backends.py` selects one."""

    backend: ClassVar[str]
    context_key: ClassVar[str] = "max_position_embeddings"
    position_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of `model_config` that extending the context may change. Without any, it cannot be extended."""
    origin: Origin = field(default_factory=Origin, kw_only=True)

    @property
    @abstractmethod
    def label(self) -> str:
        """What messages call the model."""

    @property
    @abstractmethod
    def context_length(self) -> int | None:
        """None if it has no limit."""

    @property
    @abstractmethod
    def vocab_size(self) -> int | None:
        """None until `with_vocabulary`, for a model that takes the size of its tokenizer."""

    @property
    def default_length(self) -> int:
        """Of a sample, if there is no limit and none is asked for."""
        return DEFAULT_LENGTH

    def sample_length(self, max_seq_length: int | None, or_else: str = "") -> int:
        """`or_else` is another way out, for a command that has one."""
        context = self.context_length
        if context and max_seq_length and max_seq_length > context:
            raise UsageError(
                f"train.max_seq_length is {max_seq_length}, beyond the model's context of {context}. "
                f"Lower it{or_else and f', or {or_else}'}.",
                "train.max_seq_length",
            )
        return max_seq_length or context or self.default_length

    @abstractmethod
    def for_run(self, args: RunArgs) -> Self:
        """With the options that amend a model, such as `model_config`."""

    @abstractmethod
    def with_vocabulary(self, tokens: int, multiple_of: int = 1) -> Self:
        """With at least that many rows in its embedding and head."""

    def rotation(self) -> Rotation | None:
        """None if it has no rotary embedding."""
        raise NotImplementedError

    def with_context(self, length: int, rotation: Rotation | None) -> Self:
        raise NotImplementedError

    def with_positions_of(self, other: Any) -> Self:
        """With the `position_keys` of another spec of this backend."""
        raise NotImplementedError

    def with_known_name(self, name: str, amended: Collection[str]) -> Self:
        """A checkpoint's spec beside a `model_name` from the catalog. `amended` are the keys of `model_config`."""
        return self

    def with_origin(self, **changes: Any) -> Self:
        return replace(self, origin=replace(self.origin, **changes))

    @abstractmethod
    def new_adapter(self, adapter: Adapter) -> tuple[Self, Adapter]:
        """The spec to train that adapter on, and the adapter with whatever else this backend needs."""

    @abstractmethod
    def build(self, length: int, weights: WeightSource, adapter: Adapter | None = None) -> CausalLM:
        """The model for sequences of up to `length` tokens. The built-in backends build it on the meta device."""

    @abstractmethod
    def check_run(self, tensor_parallel: int, ranks: int) -> None:
        """Refuses, or warns of, what this model cannot do in a run. It is called before the data is tokenized."""

    def plan_warnings(self) -> list[str]:
        return []

    def tying_warnings(self, parameters: int) -> list[str]:
        """For a new model whose run leaves open whether its embeddings are tied."""
        return []

    def can_split(self, tensor_parallel: int, pipeline_parallel: int) -> bool:
        return tensor_parallel == pipeline_parallel == 1

    def pipeline_blocks(self) -> int:
        """How many blocks a pipeline can divide. It refuses a model that has no stages."""
        message = f"pipeline_parallel needs the native backend, which does not run {self.label}. Use strategy fsdp."
        raise UsageError(message, "pipeline_parallel")

    def check_exportable(self, folder: Path) -> None:  # noqa: B027
        """A backend that passes this defines the methods below."""

    @property
    def is_text_tower(self) -> bool:
        """Whether it is only the decoder of the multimodal model that it came from."""
        return "text_config" in self.origin.config or "vision_config" in self.origin.config

    def merged_weights(self, source: WeightSource, adapter: Adapter) -> LazyStateDict:
        """A 4-bit base is rounded as it was in training, and the adapter is added to that in fp32."""
        raise NotImplementedError

    def transformers_config(self) -> dict[str, Any]:
        """The config.json with which transformers computes the same model."""
        raise NotImplementedError

    def save_transformers_config(self, dtype: torch.dtype, target: Path) -> None:
        """That config.json, and any code that it needs."""
        raise NotImplementedError

    def transformers_tensors(self, weights: LazyStateDict) -> Iterator[tuple[str, Tensor]]:
        """Its weights as transformers' files have them. It holds those of one block at a time."""
        raise NotImplementedError

    def save_for_peft(self, source: WeightSource, adapter: Adapter, base: str, target: Path, base_config: dict) -> None:
        """`base` names the adapter's base. `base_config` is that one's config.json, unless it is a checkpoint."""
        raise NotImplementedError


def stored_backend(folder: Path) -> str:
    """The backend of a checkpoint: native, transformers or factory."""
    if not (folder / BACKEND_FILE).exists():
        return "native"
    backend = files.read_json(folder / BACKEND_FILE).get("backend")
    if backend not in ("transformers", "factory"):
        raise UsageError(f"{folder} is for the backend {backend!r}, which this Optimist does not have. Upgrade it.")
    return backend
