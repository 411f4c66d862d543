"""The model config: litgpt's `Config`, with the fields that GPT-2 and tied embeddings need."""

import dataclasses
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import litgpt.config
import litgpt.model
import yaml
from torch import Tensor

from args import UsageError
from optimist.causal_lm import WEIGHTS_FILE
from optimist.storage.ownership import MANIFEST_FILE
from optimist.utils import files
from optimist.utils.text import did_you_mean

MODEL_CONFIG_FILE = "model_config.yaml"
EXTRAS_FILE = "model_extras.yaml"
SOURCE_CONFIG_FILE = "source_config.json"
_YARN = ("yarn_factor", "yarn_context")
_OPTIONAL_FIELDS = ("router_aux_loss_coef", "balance_each_layer", "label", *_YARN)


class ReLUMLP(litgpt.model.GptNeoxMLP):
    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.fc(x).relu())


@dataclass
class Config(litgpt.config.Config):
    mlp_class_name: Literal["GptNeoxMLP", "LLaMAMLP", "GemmaMLP", "LLaMAMoE", "ReLUMLP"] = "GptNeoxMLP"
    learned_positions: bool = False
    position_offset: int = 0
    """Unused rows at the start of the position embedding. OPT has two."""
    dropout: float = 0.0
    """Applied to the output of every attention and MLP."""
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    tie_embeddings: bool = False
    init_std: float | None = None
    """If set, initializes from N(0, init_std) as GPT-2 does. Otherwise initializes as GPT-NeoX and litgpt do."""
    router_aux_loss_coef: float = 0.0
    """The weight of the experts' load-balancing loss."""
    balance_each_layer: bool = False
    """Computes that loss for each layer. Otherwise it pools the layers, as transformers does."""
    yarn_factor: float | None = None
    """With YaRN, the factor by which the context was extended from `yarn_context`."""
    yarn_context: int | None = None
    label: str | None = None
    """What messages call the model. Unlike `name`, from which litgpt picks the norm, it decides nothing."""

    @property
    def display_name(self) -> str:
        return self.label or self.name or "custom"

    @property
    def mlp_class(self) -> type:
        return ReLUMLP if self.mlp_class_name == "ReLUMLP" else super().mlp_class

    def qkv_rows(self) -> tuple[int, ...]:
        """The row counts of Q, K and V, which litgpt stacks in one matrix."""
        return tuple(heads * self.head_size for heads in (self.n_head, self.n_query_groups, self.n_query_groups))

    def architecture(self) -> dict[str, Any]:
        """The fields that decide what the weights mean."""
        ignored: tuple[str, ...] = (
            "name",
            "hf_config",
            "dropout",
            "attention_dropout",
            "embedding_dropout",
            "init_std",
        )
        ignored += tuple(name for name in _OPTIONAL_FIELDS if not (name in _YARN and self.yarn_factor))
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in ignored}

    def save(self, folder: Path) -> None:
        """litgpt refuses unknown fields, so the extra ones go in a second file."""
        fields = {
            name: value for name, value in dataclasses.asdict(self).items() if value or name not in _OPTIONAL_FIELDS
        }
        known = {field.name: fields.pop(field.name) for field in dataclasses.fields(litgpt.config.Config)}
        (folder / MODEL_CONFIG_FILE).write_text(yaml.safe_dump(known), encoding="utf-8")
        (folder / EXTRAS_FILE).write_text(yaml.safe_dump(fields), encoding="utf-8")


def saved_fields(folder: Path) -> dict[str, Any]:
    if (folder / MANIFEST_FILE).exists() and not (folder / MODEL_CONFIG_FILE).exists():
        raise UsageError(
            f"{folder} has no {MODEL_CONFIG_FILE}. If it was trained with a model of your own, pass that as model= to "
            f"resume it, name it with --model_factory to load it, or read its {WEIGHTS_FILE} with torch.load."
        )
    fields: dict[str, Any] = {}
    for path in (folder / MODEL_CONFIG_FILE, folder / EXTRAS_FILE):
        try:
            if path.name == MODEL_CONFIG_FILE or path.exists():
                fields |= yaml.safe_load(path.read_text(encoding="utf-8"))
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            raise UsageError(f"cannot read the model config in {path}: {error}") from error
    # litgpt's downloads are still tied. Its training unties them, and writes hyperparameters.yaml.
    if not any((folder / name).exists() for name in (EXTRAS_FILE, "hyperparameters.yaml")):
        fields["tie_embeddings"] = bool(source_config(folder).get("tie_word_embeddings"))
    return fields


def source_config(folder: Path) -> dict[str, Any]:
    """The transformers config.json of the model that a checkpoint came from. Empty if there is none."""
    for path in filter(Path.exists, (folder / SOURCE_CONFIG_FILE, folder / "config.json")):
        return files.read_json(path)
    return {}


def stated_vocab_size(fields: dict[str, Any]) -> int | None:
    sizes = [fields[name] for name in ("vocab_size", "padded_vocab_size") if fields.get(name)]
    return min(sizes, default=None)


def make_config(fields: dict[str, Any], tokenizer_size: int | None = None) -> Config:
    """Validates the fields and builds the config. `vocab_size` defaults to the tokenizer's."""
    fields = validate_fields(fields)
    if fields.get("vocab_size") is None:
        fields["vocab_size"] = fields.get("padded_vocab_size") or tokenizer_size or Config.vocab_size
    width, heads, groups = (fields.get(key, getattr(Config, key)) for key in ("n_embd", "n_head", "n_query_groups"))
    if fields.get("head_size") is None and width % heads:
        raise UsageError(f"model_config: n_head ({heads}) must divide n_embd ({width}).")
    if groups and heads % groups:
        raise UsageError(f"model_config: n_query_groups ({groups}) must divide n_head ({heads}).")
    try:
        config = Config(**fields)
    except (AssertionError, ValueError, TypeError) as error:
        raise UsageError(f"model_config: litgpt refuses it: {error or 'its fields contradict each other'}") from error
    if config.shared_attention_norm and not config.parallel_residual:
        raise UsageError("model_config: shared_attention_norm needs parallel_residual.")
    if config.attention_dropout and (config.latent_attention or config.attention_logit_softcapping):
        raise UsageError("model_config.attention_dropout does not work with latent or soft-capped attention.")
    if config.mlp_class_name == "LLaMAMoE" and not 1 <= config.n_expert_per_token <= config.n_expert:
        raise UsageError(f"model_config.n_expert_per_token must be from 1 to n_expert ({config.n_expert}).")
    if config.router_aux_loss_coef and (not config.n_expert or config.n_expert_groups):
        raise UsageError("model_config.router_aux_loss_coef needs experts, without expert groups.")
    if config.yarn_factor or config.yarn_context:
        if (config.yarn_factor or 0) < 1 or not config.yarn_context:
            raise UsageError("model_config: YaRN needs a yarn_factor of at least 1, and yarn_context.")
        if config.rope_adjustments or config.rope_condense_ratio != 1 or config.rope_indices:
            raise UsageError("model_config: YaRN cannot apply to a rotary embedding that is scaled, or has two bases.")
    return config


_SIZES = {"block_size", "n_layer", "n_embd", "n_head", "n_query_groups", "head_size", "intermediate_size"}
_SIZES |= {"yarn_context", "vocab_size", "padded_vocab_size", "padding_multiple"}


def validate_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Checks each field's name, type and range, and returns a copy."""
    types = typing.get_type_hints(Config)
    for name, value in fields.items():
        option = f"model_config.{name}"
        if name not in types:
            raise UsageError(f"{option} is not a field of a model.{did_you_mean(str(name), types)}", "model_config")
        if not _has_type(value, types[name]):
            expected = str(types[name]).replace("typing.Literal", "one of ").removeprefix("<class '").removesuffix("'>")
        elif value is None:
            continue
        elif name in _SIZES and value < 1:
            expected = "at least 1"
        elif name.endswith("dropout") and not 0 <= value < 1:
            expected = "at least 0 and below 1"
        elif name in ("init_std", "norm_eps", "rope_base", "final_logit_softcapping") and value <= 0:
            expected = "above 0"
        elif name in ("position_offset", "router_aux_loss_coef") and value < 0:
            expected = "at least 0"
        elif name == "rotary_percentage" and not 0 <= value <= 1:
            expected = "from 0 to 1"
        else:
            continue
        raise UsageError(f"{option} is {value!r}, but must be {expected}.", "model_config")
    return dict(fields)


def _has_type(value: Any, annotation: Any) -> bool:
    origin, choices = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return value in choices
    if origin is list:
        return isinstance(value, list)
    if choices:
        return any(_has_type(value, choice) for choice in choices)
    if annotation in (int, float):
        return isinstance(value, int | annotation) and not isinstance(value, bool)
    return isinstance(value, annotation)
