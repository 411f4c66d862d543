"""What defines a model before it is built, on any backend, and what it keeps from the model that it came from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

from args import UsageError
from optimist.causal_lm import CausalLM
from optimist.model.adapters.lora import Adapter
from optimist.model.loading.state_dict import WeightSource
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
    """

    name: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_checkpoint(cls, folder: Path) -> "Origin":
        def first(*names: str) -> dict[str, Any]:
            return next((files.read_json(folder / name) for name in names if (folder / name).exists()), {})

        config, generation = first(SOURCE_CONFIG_FILE, "config.json"), first(SOURCE_GENERATION_FILE, GENERATION_FILE)
        return cls(first(ORIGIN_FILE).get("model"), config, generation)

    def description(self) -> str:
        """For a model from the Hub, the end of a line of the run summary."""
        repository, commit = hub.split_revision(self.name or "")
        return f", from {repository} at commit {commit[:12]}" if commit and not Path(repository).is_absolute() else ""

    def save(self, folder: Path) -> None:
        stored = {SOURCE_CONFIG_FILE: self.config, SOURCE_GENERATION_FILE: self.generation}
        for name, content in (stored | {ORIGIN_FILE: {"model": self.name} if self.name else {}}).items():
            if content:
                files.write_json(folder / name, content)


class ModelDefinition(Protocol):
    """A frozen dataclass. `NativeDefinition`, `TransformersDefinition` and `FactoryDefinition` are the three."""

    @property
    def backend(self) -> str: ...

    @property
    def label(self) -> str:
        """What messages call the model."""

    @property
    def default_length(self) -> int:
        """Of a sample, if there is no limit and none is asked for."""

    @property
    def origin(self) -> Origin: ...

    @property
    def context_length(self) -> int | None:
        """None if it has no limit."""

    @property
    def vocab_size(self) -> int | None:
        """None until `with_vocabulary`, for a model that takes the size of its tokenizer."""

    def with_vocabulary(self, tokens: int, multiple_of: int = 1) -> Self:
        """With at least that many rows in its embedding and head."""

    def check_run(self, tensor_parallel: int, ranks: int) -> None:
        """Refuses, or warns of, what this model cannot do in a run. It is called before the data is tokenized."""

    def new_adapter(self, adapter: Adapter) -> tuple[Self, Adapter]:
        """The definition to train that adapter on, and the adapter with whatever else this backend needs."""

    def build(self, length: int, weights: WeightSource, adapter: Adapter | None = None) -> CausalLM:
        """The model for sequences of up to `length` tokens. The built-in backends build it on the meta device."""


def stored_backend(folder: Path) -> str:
    """The backend of a checkpoint: native, transformers or factory."""
    if not (folder / BACKEND_FILE).exists():
        return "native"
    if (backend := files.read_json(folder / BACKEND_FILE).get("backend")) not in ("transformers", "factory"):
        raise UsageError(f"{folder} is for the backend {backend!r}, which this Optimist does not have. Upgrade it.")
    return backend


def sample_length(definition: ModelDefinition, max_seq_length: int | None) -> int:
    context = definition.context_length
    if context and max_seq_length and max_seq_length > context:
        key = "block_size" if definition.backend == "native" else "max_position_embeddings"
        raise UsageError(
            f"train.max_seq_length is {max_seq_length}, beyond the model's context of {context}. "
            f"Lower it, or raise --model_config.{key}.",
            "train.max_seq_length",
        )
    return max_seq_length or context or definition.default_length
