"""A model's definition: litgpt's `Config`, with the fields that GPT-2 and tied embeddings need."""

import dataclasses
import json
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import litgpt.config
import litgpt.model
import yaml
from torch import Tensor

from args import RunArgs, UsageError
from optimist.model.native.catalog import named_fields
from optimist.text import did_you_mean

MODEL_CONFIG_FILE = "model_config.yaml"
EXTRAS_FILE = "model_extras.yaml"
SOURCE_CONFIG_FILE = "source_config.json"


class ReLUMLP(litgpt.model.GptNeoxMLP):
    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.fc(x).relu())


@dataclass
class Config(litgpt.config.Config):
    mlp_class_name: Literal["GptNeoxMLP", "LLaMAMLP", "GemmaMLP", "LLaMAMoE", "ReLUMLP"] = "GptNeoxMLP"
    learned_positions: bool = False
    position_offset: int = 0
    """Rows before the first position's. OPT has two."""
    dropout: float = 0.0
    """On the output of every attention and MLP."""
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    tie_embeddings: bool = False
    init_std: float | None = None
    """Initialises as GPT-2 does, from N(0, init_std). By default as GPT-NeoX and litgpt do."""

    @property
    def mlp_class(self) -> type:
        return ReLUMLP if self.mlp_class_name == "ReLUMLP" else super().mlp_class

    def qkv_rows(self) -> tuple[int, ...]:
        """The heights of Q, K and V, which litgpt stacks in one matrix."""
        return tuple(heads * self.head_size for heads in (self.n_head, self.n_query_groups, self.n_query_groups))

    def architecture(self) -> dict[str, Any]:
        """The fields that decide what the weights mean."""
        ignored = ("name", "hf_config", "dropout", "attention_dropout", "embedding_dropout", "init_std")
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in ignored}

    def computes_as(self, other: "Config") -> bool:
        ignored = {"vocab_size", "padding_multiple", "tie_embeddings"}
        ignored |= set() if self.mlp_class_name in ("GptNeoxMLP", "GemmaMLP") else {"gelu_approximate"}
        return all(value == getattr(other, name) for name, value in self.architecture().items() if name not in ignored)

    def save(self, folder: Path, source: dict[str, Any] | None = None) -> None:
        """litgpt refuses fields that it does not know, so ours go in a file beside its own. See `source_for`."""
        if source:
            (folder / SOURCE_CONFIG_FILE).write_text(json.dumps(source, indent=2), encoding="utf-8")
        fields = dataclasses.asdict(self)
        known = {field.name: fields.pop(field.name) for field in dataclasses.fields(litgpt.config.Config)}
        (folder / MODEL_CONFIG_FILE).write_text(yaml.safe_dump(known), encoding="utf-8")
        (folder / EXTRAS_FILE).write_text(yaml.safe_dump(fields), encoding="utf-8")


def saved_fields(folder: Path) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for path in (folder / MODEL_CONFIG_FILE, folder / EXTRAS_FILE):
        try:
            if path.name == MODEL_CONFIG_FILE or path.exists():
                fields |= yaml.safe_load(path.read_text(encoding="utf-8"))
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            raise UsageError(f"cannot read the model's definition in {path}: {error}") from error
    # litgpt's downloads are still tied. Its training, which leaves its hyperparameters behind, unties them.
    if not any((folder / name).exists() for name in (EXTRAS_FILE, "hyperparameters.yaml")):
        fields["tie_embeddings"] = bool(source_config(folder).get("tie_word_embeddings"))
    return fields


def source_config(folder: Path) -> dict[str, Any]:
    """transformers' definition of the model that a checkpoint came from, or nothing."""
    for path in filter(Path.exists, (folder / SOURCE_CONFIG_FILE, folder / "config.json")):
        try:
            return dict(json.loads(path.read_text(encoding="utf-8-sig")))
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(f"cannot read {path}: {error}") from error
    return {}


def source_for(config: Config, checkpoint: Path | None) -> dict[str, Any]:
    """The checkpoint's `source_config`, which exporting may need, unless the model has been amended since."""
    return source_config(checkpoint) if checkpoint and config.computes_as(make_config(saved_fields(checkpoint))) else {}


def requested_fields(args: RunArgs, checkpoint: Path | None) -> dict[str, Any]:
    """The model that the arguments ask for. `model_config` amends the named model, or else the initial weights'."""
    amendments = dict(args.model_config or {})
    if args.model_name is not None:
        fields = named_fields(args.model_name)
        if checkpoint is not None and args.starting_weights():  # a name does not settle these
            saved = saved_fields(checkpoint)
            fields |= {name: saved[name] for name in ("padded_vocab_size", "tie_embeddings") if name in saved}
    elif checkpoint is not None and (args.starting_weights() or not amendments):
        fields = saved_fields(checkpoint)
    else:
        fields = {}
        if missing := [name for name in ("n_layer", "n_head", "n_embd") if name not in amendments]:
            raise UsageError(
                f"model_config alone defines a model, so it needs {', '.join(missing)}. "
                "To amend a model, name it with --model_name; the default is optimist-tiny.",
                "model_config",
            )
    if "vocab_size" in amendments:
        fields.pop("padded_vocab_size", None)
    if args.train.tie_embeddings is not None:
        amendments["tie_embeddings"] = args.train.tie_embeddings
    return checked(fields | amendments, Config)


def stated_vocab_size(fields: dict[str, Any]) -> int | None:
    sizes = [fields[name] for name in ("vocab_size", "padded_vocab_size") if fields.get(name)]
    return min(sizes, default=None)


def make_config(fields: dict[str, Any], tokenizer_size: int | None = None) -> Config:
    """A model that states no vocabulary takes the tokenizer's."""
    fields = checked(fields, Config)
    if fields.get("vocab_size") is None:
        fields["vocab_size"] = fields.get("padded_vocab_size") or tokenizer_size or Config.vocab_size
    sizes = {name: fields.get(name, getattr(Config, name)) for name in ("n_embd", "n_head", "n_query_groups")}
    if fields.get("head_size") is None and sizes["n_embd"] % sizes["n_head"]:
        raise UsageError("model_config: n_head ({n_head}) must divide n_embd ({n_embd}).".format(**sizes))
    if sizes["n_head"] % (sizes["n_query_groups"] or 1):
        raise UsageError(
            "model_config: n_query_groups ({n_query_groups}) must divide n_head ({n_head}).".format(**sizes)
        )
    try:
        config = Config(**fields)
    except (AssertionError, ValueError, TypeError) as error:
        raise UsageError(f"model_config: litgpt refuses it: {error or 'its fields contradict each other'}") from error
    if config.shared_attention_norm and not config.parallel_residual:
        raise UsageError("model_config: shared_attention_norm needs parallel_residual.")
    if config.attention_dropout and (config.latent_attention or config.attention_logit_softcapping):
        raise UsageError("model_config.attention_dropout does not work with latent or soft-capped attention.")
    return config


def sequence_length(config: Config, max_seq_length: int | None) -> int:
    if max_seq_length is not None and max_seq_length > config.block_size:
        raise UsageError(
            f"train.max_seq_length is {max_seq_length}, beyond the model's context of {config.block_size}. "
            "Lower it, or raise --model_config.block_size.",
            "train.max_seq_length",
        )
    return max_seq_length or config.block_size


_SIZES = {"block_size", "n_layer", "n_embd", "n_head", "n_query_groups", "head_size", "intermediate_size"}
_SIZES |= {"vocab_size", "padded_vocab_size", "padding_multiple"}


def checked(fields: dict[str, Any], config_class: type) -> dict[str, Any]:
    types = typing.get_type_hints(config_class)
    for name, value in fields.items():
        option = f"model_config.{name}"
        if name not in types:
            nearest = did_you_mean(str(name), types)
            raise UsageError(f"{option} is not a field of a model.{nearest}", "model_config")
        if not _is_of(value, types[name]):
            expected = str(types[name]).replace("typing.Literal", "one of ").removeprefix("<class '").removesuffix("'>")
            raise UsageError(f"{option} is {value!r}, but must be {expected}.", "model_config")
        if name in _SIZES and value is not None and value < 1:
            raise UsageError(f"{option} is {value}, but must be at least 1.", "model_config")
        if name.endswith("dropout") and not 0 <= value < 1:
            raise UsageError(f"{option} is {value}, but must be at least 0 and below 1.", "model_config")
        if (
            name in ("init_std", "norm_eps", "rope_base", "final_logit_softcapping")
            and value is not None
            and value <= 0
        ):
            raise UsageError(f"{option} is {value}, but must be above 0.", "model_config")
        if name == "position_offset" and value < 0:
            raise UsageError(f"{option} is {value}, but must be at least 0.", "model_config")
        if name == "rotary_percentage" and not 0 <= value <= 1:
            raise UsageError(f"{option} is {value}, but must be from 0 to 1.", "model_config")
    return dict(fields)


def _is_of(value: Any, annotation: Any) -> bool:
    origin, choices = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return value in choices
    if origin is list:
        return isinstance(value, list)
    if choices:
        return any(_is_of(value, choice) for choice in choices)
    if annotation in (int, float):
        return isinstance(value, int | annotation) and not isinstance(value, bool)
    return isinstance(value, annotation)
