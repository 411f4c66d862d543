"""Every option of a run, with its validation.

A field's docstring is its `--help` text. This module does not import torch, so help and argument errors are instant.
"""

import datetime
import math
import os
import re
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Optional, TypeVar

if TYPE_CHECKING:  # all code that reads such an option runs after it has been derived
    _T = TypeVar("_T")
    Derivable = Annotated[_T, "or None, until the run derives it"]
    Interval = int | None
else:
    Derivable = Optional
    Interval = int | Literal["auto"] | None

CONFIG_FORMAT_VERSION = 3
AUTO: Any = "auto"
NOT_GIVEN: Any = None

WARMUP_UNITS = ("lr_warmup_steps", "lr_warmup_samples", "lr_warmup_fraction")
DECAY_UNITS = ("lr_decay_steps", "lr_decay_samples")
LENGTH_LIMITS = ("max_steps", "max_tokens", "max_samples", "epochs")
FINETUNING_BATCH: dict[str, Any] = {"global_batch_size": 16, "micro_batch_size": "auto"}
OBJECTIVES_ON_PAIRS = ("dpo", "simpo")
BUILT_IN_REWARDS = ("exact_answer", "final_number", "pattern")
LORA_ALPHA = 32.0
VALIDATION_BATCHES = 100
LORA_BLOCK_TARGETS = ("query", "key", "value", "projection", "mlp")
LORA_TARGETS = (*LORA_BLOCK_TARGETS, "head")
COLUMN_ROLES: tuple[str, ...] = ("messages", "question", "options", "answer")
COLUMN_ROLES += ("instruction", "input", "output", "system", "prompt", "completion", "text")
COLUMN_ROLES += ("chosen", "rejected", "history", "tools", "reasoning", "train", "chat_template_kwargs")

_NUMBERS = ("beta1", "beta2", "beta3", "eps", "eps_root")
_OPTIMIZERS_OWN = (*_NUMBERS, "hint_method", "hint_args", "init_args", "state_bits")
_GROUP_SETTINGS: dict[str, tuple[Any, str]] = {
    "params": (str | list, "a role, a pattern or a list of them"),
    "name": (str, "an optimizer's name"),
    **dict.fromkeys(("learning_rate", "lr_ratio", "weight_decay", *_NUMBERS), (int | float, "a number")),
    "hint_method": (int | str, "a hint"),
    **dict.fromkeys(("hint_args", "init_args"), (dict, "a mapping")),
}


class UsageError(ValueError):
    """Invalid input. The message names the option or the file, and says how to fix it."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


@dataclass
class TrainArgs:
    """Batch size, run length, warmup and checkpointing. A step is one optimizer step."""

    save_interval: Interval = AUTO
    """Steps between checkpoints. auto is 1000 in pretraining, and 200 in finetuning. The last step is always saved."""
    log_interval: int = 1
    """Steps between logged metrics."""
    global_batch_size: Derivable[int] = 64
    """Samples per optimizer step, summed over all devices. It is exact for any number of devices. null leaves it to
    size."""
    micro_batch_size: int | Literal["auto"] = 4
    """Maximum samples per forward pass on one device; gradient accumulation makes up the global batch. It affects
    memory and speed, not the result. auto picks the fastest size that fits."""
    lr_warmup_steps: int | None = None
    """Steps of linear learning-rate warmup. By default it is derived from the run's length."""
    epochs: int | None = None
    """Ends the run after this many epochs. A run with no length limit trains for one epoch."""
    max_tokens: int | None = None
    """Ends the run at the last step that fits within this many tokens."""
    max_steps: int | None = None
    """Ends the run after this many steps."""
    max_seq_length: int | None = None
    """Sequence length in tokens; in finetuning, the maximum. Defaults to the model's context length. In pretraining
    from a checkpoint, a longer one extends that context."""
    tie_embeddings: bool | None = None
    """Shares the weights of the output head and the token embedding. Defaults to the model's or checkpoint's
    setting."""
    max_samples: int | None = None
    """Ends the run at the last step that fits within this many samples."""
    max_time: float | None = None
    """Saves a checkpoint and exits with status 75 after this many seconds. The schedule is not shortened, but
    size auto plans the run to end by then."""
    lr_warmup_fraction: float | None = None
    """Warmup length as a fraction of the run's steps, instead of lr_warmup_steps."""
    lr_warmup_samples: int | None = None
    """Warmup length in samples, instead of lr_warmup_steps."""
    lr_decay_steps: int | None = None
    """The step at which the learning rate reaches optim.min_lr. Defaults to the last step."""
    lr_decay_samples: int | None = None
    """The number of samples at which the learning rate reaches optim.min_lr, instead of lr_decay_steps."""
    batch_ramp: list[int] | None = None
    """[start, increment, samples]: grows the batch size from start to global_batch_size over that many samples."""
    activation_checkpointing: bool = False
    """Recomputes each block's activations in the backward pass, trading speed for memory."""
    goldfish_k: int | None = None
    """Goldfish loss, against memorization: drops one in k target tokens, the same ones wherever a passage recurs."""
    round_steps: int | None = None
    """Local steps that each participant of a federated run takes before the weights are averaged."""
    keep_checkpoints: int | None = 5
    """Number of most recent step-* checkpoints to keep. null keeps all."""
    save_in_background: bool = True
    """Writes checkpoints from a copy in CPU memory while training continues."""
    skip_steps: str | int | list | None = None
    """Steps whose batches are consumed without training, such as 1200-1250,1400. Ranges include both ends."""
    stall_timeout: float | None = 1800.0
    """Exits with status 1 if no forward-backward pass finishes for this many seconds, or if no rank does any work for
    as long while the run starts or saves. null disables the timeout."""
    max_skipped_steps: int = 20
    """Fails the run after this many consecutive steps skipped for a gradient that is not finite or above max_norm."""
    z_loss: float | None = field(default=None, kw_only=True)
    """Adds this times the squared log of the softmax's normalizer to each token's loss, as PaLM does. It is logged
    apart. Defaults to 1e-4 for a new model of 100M parameters or more, and otherwise to 0."""

    def __post_init__(self) -> None:
        check = _Checks(self, "train.")
        check.interval("save_interval")
        check.at_least(1, "log_interval", "global_batch_size", "max_seq_length", *LENGTH_LIMITS)
        check.at_least(1, "keep_checkpoints", "max_skipped_steps", "round_steps", *DECAY_UNITS)
        check.at_least(2, "goldfish_k")
        check.that("skip_steps", _parse_steps, "steps from 1 or ranges of them, such as 1200-1250,1400")
        check.at_least(0, *WARMUP_UNITS, "z_loss")
        check.positive("max_time", "stall_timeout")
        check.that("lr_warmup_fraction", lambda fraction: fraction <= 1, "at most 1")
        check.that("micro_batch_size", lambda size: size == "auto" or size >= 1, "at least 1, or auto")
        check.that(
            "batch_ramp",
            lambda ramp: len(ramp) == 3 and min(ramp) >= 1 and ramp[0] <= (self.global_batch_size or math.inf),
            f"[start, increment, samples], all positive, with a start of at most {self.global_batch_size}",
        )
        check.at_most_one(*WARMUP_UNITS)
        check.at_most_one(*DECAY_UNITS)

    def batch_size(self, devices: int, num_nodes: int = 1) -> int:
        """The maximum number of samples per step on one data-parallel rank."""
        ranks = devices * num_nodes
        if ranks < 1:
            raise UsageError(f"a run needs at least one device, not {ranks}")
        if self.global_batch_size < ranks:
            raise UsageError(
                f"train.global_batch_size is {self.global_batch_size}, less than one sample for each of {ranks} ranks. "
                "Raise it, or use fewer devices.",
                "train.global_batch_size",
            )
        return ceil_div(self.global_batch_size, ranks)

    def gradient_accumulation_iters(self, devices: int, num_nodes: int = 1) -> int:
        """The maximum number of micro-batches per step on one data-parallel rank."""
        if self.micro_batch_size == "auto":
            raise UsageError("train.micro_batch_size is still 'auto': a run resolves it when it starts")
        return ceil_div(self.batch_size(devices, num_nodes), self.micro_batch_size)

    def skips(self, step: int) -> bool:
        return self.skip_steps is not None and any(step in steps for steps in _parse_steps(self.skip_steps))

    def global_batch_size_after(self, samples: int) -> int:
        """The global batch size of the next step, once `samples` samples have been consumed."""
        if self.batch_ramp is None:
            return self.global_batch_size
        start, increment, ramp_samples = self.batch_ramp
        increments = samples * (self.global_batch_size - start) // (increment * ramp_samples)
        return min(self.global_batch_size, start + increment * increments)


@dataclass
class OptimArgs:
    """The optimizer and the learning-rate schedule."""

    name: str = "auto"
    """oftrl, ftrl, aoftrl, omd, oomd, aoomd, ogd, eg, omuon, osoap, muon, adamw (or adam), nadam, sgd, sgdm, adamw8bit,
    a class path such as torch.optim.RMSprop, or file.py:Class. auto is adamw from a checkpoint. For a new model it
    chooses osoap or omuon by the width and the batch size."""
    learning_rate: Derivable[float] = NOT_GIVEN
    """Peak learning rate, reached at the end of the warmup. By default it is derived from the model, the method, the
    batch size and the run's length."""
    min_lr: float | None = None
    """Minimum learning rate, reached at the end of the decay. Defaults to a tenth of the peak."""
    embedding_lr_ratio: float | None = None
    """Learning-rate multiplier for the embeddings. Defaults to 1."""
    head_lr_ratio: float | None = None
    """Learning-rate multiplier for the output head, and for an embedding that is tied to it. Defaults to 1."""
    weight_decay: Derivable[float] = NOT_GIVEN
    """Decoupled weight decay, applied to parameters with two or more dimensions. By default it is derived."""
    beta1: float | None = None
    """Decay rate of the first moment (momentum). Defaults to 0.9, or 0.99 for ftrl and eg, or a third-party
    class's own."""
    beta2: float | None = None
    """Decay rate of the second moment (squared gradients). Defaults to 0.95, or 0.9801 for ftrl and eg, or a
    third-party class's own."""
    max_norm: float | None = 1.0
    """Clips the gradient to this global L2 norm. null turns that off."""
    skip_above_max_norm: bool = False
    """Skips a step whose gradient norm exceeds max_norm, instead of clipping the gradient."""
    schedule: Derivable[Literal["cosine", "linear", "polynomial", "wsd", "constant"]] = NOT_GIVEN
    """Shape of the learning-rate decay after the warmup. wsd is warmup-stable-decay. By default it is derived."""
    decay_power: float | None = None
    """Exponent of the linear and polynomial schedules. Defaults to 1."""
    decay_fraction: float | None = None
    """Final fraction of the post-warmup schedule over which wsd decays. Defaults to 0.2."""
    beta3: float | None = None
    """Weight of the previous hint or update in hints that blend it with the gradient, such as ema. Defaults to 0.9.
    For an optimizer class with three betas, it is the third."""
    eps: float | None = None
    """Added to the update's denominator, outside the square root. Defaults to 1e-8."""
    eps_root: float | None = None
    """Added to the update's denominator, inside the square root. Defaults to 0."""
    hint_method: int | str | None = None
    """How an optimistic optimizer predicts the next gradient: a number from 0 to 20, a hint's name, cheating, or
    file.py:function. The default depends on the optimizer."""
    cheat_batch: Literal["next", "fresh", "same"] | None = None
    """The batch on which the cheating hint is computed. Defaults to next, the one that the next step trains on."""
    random_scaling: Literal["none", "exponential", "uniform"] | None = None
    """Multiplies each update by a random draw from Exp(1) (exponential) or U(0, 2) (uniform)."""
    state_bits: Literal[8, 32] | None = None
    """8 quantizes the optimizer state with bitsandbytes. Of the named optimizers, ftrl and oftrl support it."""
    lr_scaling: Literal["linear", "sqrt"] | None = None
    """Multiplies learning_rate and min_lr by global_batch_size / reference_batch_size, or by its square root."""
    reference_batch_size: int | None = None
    """The global batch size for which learning_rate was tuned. Required by lr_scaling."""
    init_args: dict | None = None
    """Extra keyword arguments for the optimizer's constructor, such as c, correlation, mu and ns_steps."""
    hint_args: dict | None = field(default=None, kw_only=True)
    """Values for the hyperparameters of your own hint, as in --optim.hint_args.gamma 0.5."""
    groups: dict | None = field(default=None, kw_only=True)
    """Groups of parameters with an optimizer or settings of their own, as in --optim.groups.embeddings.name adamw. A
    group's params are roles (matrices, embeddings, head, vectors) or patterns for names, by default its own name. It
    may set name, learning_rate or lr_ratio, weight_decay, the betas, eps, eps_root, hint_method, hint_args and
    init_args."""
    cooldown_steps: int | None = field(default=None, kw_only=True)
    """With resume: ends the run this many steps later, decaying from the checkpoint's learning rate to min_lr.
    0 returns a run to its schedule."""
    cooldown_shape: Literal["linear", "sqrt"] | None = field(default=None, kw_only=True)
    """The cooldown's decay: 1 - x (linear, the default) or 1 - sqrt(x)."""
    embedding_weight_decay: float | None = field(default=None, kw_only=True)
    """Weight decay of the embeddings, and of a head that is tied to them. Defaults to 0 for a new model of 100M
    parameters or more, and otherwise to weight_decay."""

    def __post_init__(self) -> None:
        check = _Checks(self, "optim.")
        check.at_least(0, "learning_rate", "min_lr", "weight_decay", "eps", "eps_root", "cooldown_steps")
        check.at_least(0, "embedding_weight_decay")
        check.at_least(1, "reference_batch_size")
        check.positive("max_norm", "decay_power", "embedding_lr_ratio", "head_lr_ratio")
        check.that("decay_fraction", lambda fraction: 0 < fraction <= 1, "above 0 and at most 1")
        check.that("beta3", lambda beta: 0 <= beta <= 1, "from 0 to 1")
        for name in ("beta1", "beta2"):
            check.that(name, lambda beta: 0 <= beta < 1, "at least 0 and below 1")
        peak = self.learning_rate
        check.that("min_lr", lambda min_lr: peak is None or min_lr <= peak, f"at most optim.learning_rate ({peak})")
        if self.lr_scaling and self.reference_batch_size is None:
            raise UsageError("optim.lr_scaling needs optim.reference_batch_size", "optim.lr_scaling")
        for name, group in (self.groups or {}).items():
            _check_group(f"optim.groups.{name}", group)
            try:
                self.of_group(name)
            except UsageError as error:
                raise UsageError(str(error).replace("optim.", f"optim.groups.{name}.", 1), "optim.groups") from error

    def of_group(self, name: str) -> "OptimArgs":
        """A group's settings. One with another optimizer or hint inherits none of the settings of that."""
        own = {key: value for key, value in (self.groups or {})[name].items() if value is not None}
        inherited: dict[str, Any] = {"groups": None, "min_lr": None}
        if own.get("name", self.name) != self.name:
            inherited |= dict.fromkeys(_OPTIMIZERS_OWN)
        elif own.get("hint_method", self.hint_method) != self.hint_method:
            inherited["hint_args"] = None
        if "lr_ratio" in own or "learning_rate" in own:
            inherited |= {"embedding_lr_ratio": None, "head_lr_ratio": None}
            inherited["learning_rate"] = self.learning_rate and self.learning_rate * own.get("lr_ratio", 1)
        if "weight_decay" in own:
            inherited["embedding_weight_decay"] = None
        for key in own.keys() & {"init_args", "hint_args"}:
            own[key] = (inherited.get(key, getattr(self, key)) or {}) | own[key]
        return replace(self, **inherited | {key: own[key] for key in own.keys() - {"params", "lr_ratio"}})

    def passes_per_step(self) -> int:
        hints = [self.hint_method, *(group.get("hint_method") for group in (self.groups or {}).values())]
        return 2 if "cheating" in hints else 1

    def rates(self, global_batch_size: int) -> tuple[float, float]:
        """The peak and the minimum learning rate, after `lr_scaling`."""
        factor = 1.0
        if self.lr_scaling and self.reference_batch_size:
            factor = (global_batch_size / self.reference_batch_size) ** {"linear": 1, "sqrt": 0.5}[self.lr_scaling]
        min_lr = self.learning_rate / 10 if self.min_lr is None else self.min_lr
        return self.learning_rate * factor, min_lr * factor


@dataclass
class DataArgs:
    """The training data. Each text file is one document, as is each row of the other formats."""

    default_split: ClassVar[tuple[float, ...]] = (98.0, 2.0, 0.0)

    path: str | list | None = None
    """A file, directory, glob, URL or list of them, optionally compressed. A list of {path, weight} is a weighted
    mixture, whose entries may have a name for their metrics. In pretraining a weight may change: {0: 1, 0.8: 5} maps
    fractions of the run to the weight from there on."""
    val_path: str | dict | None = None
    """Validation data: a path, or a mapping from names to paths. Defaults to a folder's validation files, or else to a
    split of the training data."""
    split: str | list[float] | None = None
    """Relative sizes of the training, validation and test splits. Defaults to 98,2,0, or 95,5,0 in finetuning."""
    format: Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "tokens"] = "auto"
    """Format of the data files. auto infers it from the file names."""
    text_column: str = "text"
    """The column or JSON key that holds the text."""
    encoding: str = "utf-8"
    """Text encoding of all files that have no byte-order mark."""
    quoted: bool = True
    """Treats quotation marks in CSV and TSV files as enclosing cells. false keeps them as part of the text."""
    shuffle: bool = True
    """Shuffles the training samples. false trains on them in file order."""
    cache_dir: str | None = None
    """Directory for tokenized data and converted models. Defaults to $OPTIMIST_CACHE, or else optimist/ in
    $XDG_CACHE_HOME or ~/.cache."""
    token_dtype: Literal["uint16", "uint32"] | None = field(default=None, kw_only=True)
    """The type of the ids in token files that have no header or index, such as nanoGPT's and OLMo's."""
    special_tokens: str | list[str] | None = field(default=None, kw_only=True)
    """Tokens to add to the tokenizer and the model. Each is one token wherever it occurs in the data. LoRA also trains
    their rows of the embedding and the head, including those of a token that already exists."""
    split_by: Literal["sample", "position"] | None = field(default=None, kw_only=True)
    """sample spreads the held-out part over all the data, and keeps duplicates on one side. position takes consecutive
    ranges, for data in time order. Defaults to sample, or to position for token files with an explicit split."""
    built_in: bool = field(default=False, kw_only=True)
    """Without a path, trains on the demo's data: the source of Python's standard library, or in finetuning 40
    model-written examples."""
    mask_documents: bool = field(default=False, kw_only=True)
    """In pretraining, restarts attention and positions at each document, so that each is scored as it is alone."""

    def __post_init__(self) -> None:
        check = _Checks(self, "data.")
        weights = "weights above 0, or with mappings from a fraction below 1 to a weight, such as {0: 1, 0.8: 5}"
        check.that("path", _is_corpus, f"a path, a list of paths, or a list of {{path, weight}} with {weights}")
        for fraction, stage in self.stages():
            if not any(stage):
                raise UsageError(f"data.path has no corpus with a weight from {fraction:g} of the run on.", "data.path")
        check.that("encoding", _is_encoding, "the name of a text encoding, such as cp1252")
        check.that("val_path", _is_val_path, "a path, or a mapping from names to paths")
        check.that("split", _parse_split, "two or three weights such as 950,50,0, none negative and the first positive")
        check.at_most_one("val_path", "split")
        check.that("special_tokens", lambda _: all(map(str.strip, self.added_tokens())), "tokens that are not blank")

    def added_tokens(self) -> list[str]:
        """`special_tokens` as a list without repeats."""
        tokens = [self.special_tokens] if isinstance(self.special_tokens, str) else self.special_tokens
        return list(dict.fromkeys(tokens or ()))

    def mixture(self) -> list[tuple[str | list[str] | None, float]]:
        """Each corpus and its weight. Most runs have one. Where weights change, it is their mean share."""
        if not (isinstance(self.path, list) and isinstance(self.path[0], dict)):
            return [(self.path, 1.0)]
        stages = self.stages()
        weights = stages[0][1]
        if stages[1:]:
            ends = [*(fraction for fraction, _ in stages[1:]), 1.0]
            parts = [(stage, (end - start) / sum(stage)) for (start, stage), end in zip(stages, ends, strict=True)]
            weights = [sum(stage[index] * factor for stage, factor in parts) for index in range(len(weights))]
        return [(entry["path"], weight) for entry, weight in zip(self.path, weights, strict=True)]

    def stages(self) -> list[tuple[float, list[float]]]:
        """Each fraction of the run at which the mixture changes, from 0, with every corpus's weight from there on."""
        if not (isinstance(self.path, list) and isinstance(self.path[0], dict)):
            return [(0.0, [1.0])]
        schedules = [_parse_weight(entry["weight"]) for entry in self.path]
        stages = [(0.0, [each.get(0.0, 0) for each in schedules])]
        for fraction in sorted(set().union(*schedules)):
            weights = [each.get(fraction, before) for each, before in zip(schedules, stages[-1][1], strict=True)]
            if weights != stages[-1][1]:
                stages.append((fraction, weights))
        return stages

    def mixture_names(self) -> list[str | None]:
        """The name that each corpus was given, if any."""
        if isinstance(self.path, list) and isinstance(self.path[0], dict):
            return [entry.get("name") and str(entry["name"]) for entry in self.path]
        return [None]

    def split_weights(self) -> tuple[float, ...]:
        """The relative sizes of the training, validation and test splits."""
        if self.split is not None:
            return _parse_split(self.split)
        return (1.0, 0.0, 0.0) if self.val_path else self.default_split


@dataclass
class ExampleArgs(DataArgs):
    """The finetuning data: instructions, prompts and completions, chats, preference pairs, multiple choice or text."""

    default_split = (95.0, 5.0, 0.0)

    shape: Literal["auto", "chat", "choice", "instruction", "completion", "text", "preference"] = "auto"
    """Schema of the records. auto infers it from each file's columns."""
    columns: dict | None = None
    """Maps roles to your column names, as in --data.columns.output Reply. The roles are messages; question, options
    (one column or a list), answer; instruction, input, output; prompt, completion; chosen, rejected; text; and
    system, history, tools, reasoning, train, chat_template_kwargs. A column may be nested, as in meta.title, or a
    format string, as in 'Title: {title}'. An empty name leaves a role unread."""
    answer_form: Literal["auto", "letter", "text", "from_0", "from_1", "label"] = "auto"
    """How multiple-choice answers are written. auto infers it from the whole file, and fails if it is ambiguous."""
    prompt_style: str = "auto"
    """Prompt template: chat (the model's chat template), plain, or a litgpt style such as alpaca. auto uses the
    checkpoint's style, or else its chat template, or else alpaca for instructions and plain for prompts."""
    mask_prompt: bool = True
    """Computes the loss on the responses only, not on the prompts."""
    chat_template: str | None = field(default=None, kw_only=True)
    """Replaces the model's chat template: a Jinja file, another model's name or folder, or chatml. Its markers are
    added as tokens, and it is saved with the checkpoint and the export."""
    template_date: str | None = field(default=None, kw_only=True)
    """The date that a chat template sees, as YYYY-MM-DD. Defaults to the checkpoint's, or else 2025-01-01."""
    parse_special_tokens: bool = field(default=False, kw_only=True)
    """Reads the spelling of a special token as that token anywhere in the data, also inside a message."""
    ignore_columns: str | list[str] | None = field(default=None, kw_only=True)
    """Columns of text to leave out on purpose, as in notes,schema. Otherwise a column with no role is refused."""
    max_truncated: float | None = field(default=None, kw_only=True)
    """Refuses the data if train.max_seq_length cuts more than this share of the examples. Presets set it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        roles = ", ".join(COLUMN_ROLES)
        check = _Checks(self, "data.")
        check.that("columns", _is_column_map, f"a mapping from roles ({roles}) to column names")
        check.that("template_date", _is_date, "a date such as 2025-01-01")
        check.that("max_truncated", lambda share: 0 <= share <= 1, "from 0 to 1")
        if self.chat_template and self.prompt_style not in ("auto", "chat"):
            raise UsageError(f"data.chat_template cannot apply: data.prompt_style is {self.prompt_style}.")


@dataclass
class LoraArgs:
    """LoRA. The base model is frozen, and only the low-rank adapters are trained and saved.

    By default it adapts every matrix in the blocks. If you turn any of them on, it adapts those, and the query and the
    value unless you turn them off.
    """

    r: int = 0
    """Rank of the adapters. 0 disables LoRA and finetunes all weights."""
    alpha: Derivable[float] = NOT_GIVEN
    """Scales each adapter's output by alpha / r. Defaults to 32, at which the best learning rate suits any rank."""
    dropout: float = 0.0
    """Dropout probability on each adapter's input."""
    query: Derivable[bool] = NOT_GIVEN
    """Adapts the attention query projection."""
    key: Derivable[bool] = NOT_GIVEN
    """Adapts the attention key projection."""
    value: Derivable[bool] = NOT_GIVEN
    """Adapts the attention value projection."""
    projection: Derivable[bool] = NOT_GIVEN
    """Adapts the attention output projection."""
    mlp: Derivable[bool] = NOT_GIVEN
    """Adapts the linear layers of the MLP."""
    head: bool = False
    """Adapts the output head."""

    def __post_init__(self) -> None:
        check = _Checks(self, "lora.")
        check.at_least(0, "r")
        check.positive("alpha")
        check.that("dropout", lambda probability: 0 <= probability < 1, "at least 0 and below 1")
        if self.r and not (self.head or any(self.block_targets().values())):
            raise UsageError(f"LoRA has nothing to adapt. Set one of lora.{', lora.'.join(LORA_TARGETS)}.", "lora.r")

    def block_targets(self) -> dict[str, bool]:
        """Whether each kind of matrix in the blocks is adapted."""
        given = {name: getattr(self, name) for name in LORA_BLOCK_TARGETS if getattr(self, name) is not None}
        by_default = ("query", "value") if any(given.values()) else LORA_BLOCK_TARGETS
        return {name: given.get(name, name in by_default) for name in LORA_BLOCK_TARGETS}


@dataclass
class FederatedArgs:
    """How a federated run combines the participants' weights at the end of each round."""

    weighting: Literal["tokens", "equal"] = "tokens"
    """Weights each participant by the target tokens that it trained on in the round, or all of them equally."""
    outer_optimizer: Literal["sgd", "nesterov", "adam"] | None = None
    """Optimizer that treats the averaged weight change as a negative gradient; DiLoCo uses nesterov. By default the
    change is applied directly."""
    outer_learning_rate: float = 0.7
    """Learning rate of the outer optimizer."""
    outer_momentum: float = 0.9
    """Momentum of the nesterov outer optimizer, or beta1 of adam."""

    def __post_init__(self) -> None:
        check = _Checks(self, "federated.")
        check.positive("outer_learning_rate")
        check.that("outer_momentum", lambda beta: 0 < beta < 1, "above 0 and below 1")


@dataclass
class GuardArgs:
    """The spike guard. It skips steps whose loss or gradient norm spikes, and rolls back if the spikes persist."""

    enabled: bool = False
    """Turns the spike guard on."""
    window: int = 50
    """Number of recent good steps from which the normal range is estimated."""
    threshold: float = 6.0
    """A loss or gradient norm is a spike if it is this many deviations above its recent median."""
    patience: int = 5
    """Consecutive spikes after which the run rolls back to its last good checkpoint."""
    max_rollbacks: int = 3
    """Maximum number of rollbacks. The run fails if it needs another."""
    lr_factor: float = 1.0
    """Each rollback multiplies the learning rate by this factor for the rest of the run."""

    def __post_init__(self) -> None:
        check = _Checks(self, "guard.")
        check.at_least(5, "window")
        check.at_least(1, "patience")
        check.at_least(0, "max_rollbacks")
        check.positive("threshold")
        check.that("lr_factor", lambda factor: 0 < factor <= 1, "above 0 and at most 1")


@dataclass
class EvalArgs:
    """Validation, early stopping and the best checkpoint."""

    interval: Interval = AUTO
    """Steps between validations. auto is 1000 for a new model. From a checkpoint it is a tenth of the run, up to 200,
    and at least the number of batches in a validation."""
    max_iters: int | None = None
    """Maximum global batches per validation. Defaults to 100, and to about 10M tokens for a new model of 100M
    parameters or more. The samples do not depend on the seed or the number of devices."""
    initial_validation: Derivable[bool] = NOT_GIVEN
    """Validates before the first step, and logs the result as step 0. By default a run from a checkpoint does."""
    final_validation: bool = True
    """Validates after the last step."""
    max_samples: int | None = None
    """Maximum samples per validation, instead of max_iters."""
    part: Literal["val", "test"] = "val"
    """The part to validate on, of data.split or of a folder's files."""
    max_new_tokens: int = 100
    """Length in tokens of the sample text that is generated after training. 0 disables it."""
    keep_best: str | None = None
    """Saves as best/ the checkpoint with the best value of this metric: val_loss, val_accuracy, val_reward, or one
    of them for a named set, as in val_loss/NAME."""
    patience: int | None = None
    """Stops early after this many validations without improvement in keep_best, which then defaults to val_loss,
    or under grpo to val_reward."""
    shuffle: bool = field(default=True, kw_only=True)
    """Spreads the validation samples over the whole set. false takes its first ones."""
    tasks: str | list[str] | None = field(default=None, kw_only=True)
    """Tasks of lm-evaluation-harness to run at each validation, as in hellaswag,arc_easy. It needs the extra eval."""
    include_path: str | None = field(default=None, kw_only=True)
    """A folder with your own tasks' YAML files. They may run code, so it must be given again to resume."""
    task_limit: int | None = field(default=None, kw_only=True)
    """Scores only this many of each task's examples."""
    weight_by: Literal["mixture", "tokens"] | None = field(default=None, kw_only=True)
    """How val_loss combines the held-out parts of a mixture's corpora. Defaults to mixture, their training weights."""

    def __post_init__(self) -> None:
        check = _Checks(self, "eval.")
        check.interval("interval")
        check.at_least(1, "max_iters", "max_samples", "patience", "task_limit")
        check.at_least(0, "max_new_tokens")
        metrics = ("val_loss", "val_accuracy", "val_reward")
        check.that("keep_best", lambda name: name.partition("/")[0] in metrics, " or ".join(metrics))

    def task_names(self) -> list[str]:
        return split_names(self.tasks or [])

    def best_metric(self, default: str = "val_loss") -> str | None:
        return self.keep_best or (default if self.patience else None)


@dataclass
class ObjectiveArgs:
    """What a run minimizes. Pretraining takes cross_entropy and distill."""

    name: Literal["cross_entropy", "dpo", "simpo", "grpo", "distill"] = "cross_entropy"
    """dpo and simpo learn from pairs of a chosen and a rejected reply, grpo from rewards for its own replies, and
    distill from a teacher. A pair, or a prompt with all its replies, counts as one sample."""
    beta: float | None = None
    """The factor on the log-probabilities: 0.1 for dpo, and 2 for simpo. For grpo it is the weight of the KL
    divergence from the starting model, by default 0."""
    gamma: float = 0.5
    """The margin between the two rewards that simpo aims at."""
    rewards: str | list[str] | None = None
    """grpo's reward functions: exact_answer, final_number, pattern, or file.py:name for one as TRL takes it."""
    reward_weights: list[float] | None = None
    """The weight of each in their sum. Defaults to 1."""
    pattern: str | None = None
    """The regular expression that the reward pattern looks for in a completion."""
    group_size: int = 8
    """The completions that grpo samples for each prompt."""
    max_new_tokens: int = 256
    """The most tokens after a prompt, with any tools' results."""
    temperature: float = 1.0
    """Of sampling, and of the distributions in the loss."""
    mask_truncated: bool = True
    """Leaves a completion that was cut short out of grpo's loss. Its reward still counts in its group."""
    tools: str | list[str] | None = None
    """Functions that the model may call under grpo, each as file.py:name, with type hints and a docstring."""
    max_turns: int = 4
    """The most replies in an episode with tools."""
    teacher: str | None = None
    """The checkpoint that distill learns from. It must have the student's vocabulary."""
    on_policy: bool = False
    """Distills on the student's own replies to the prompts, with the reverse KL divergence."""
    text_weight: float = 0.0
    """The share of distill's loss that is the cross-entropy on the text."""

    def __post_init__(self) -> None:
        check = _Checks(self, "objective.")
        check.positive("temperature", *(["beta"] if self.name in OBJECTIVES_ON_PAIRS else []))
        check.at_least(0, "beta", "gamma")
        check.at_least(1, "max_new_tokens", "max_turns")
        check.at_least(2, "group_size")
        check.that("text_weight", lambda share: 0 <= share < 1, "at least 0 and below 1")
        check.that("pattern", _is_pattern, "a regular expression")
        needed = {"grpo": "rewards", "distill": "teacher"}.get(self.name)
        if needed and not getattr(self, needed):
            raise UsageError(f"objective.name {self.name} needs objective.{needed}.", "objective.name")
        rewards = self.reward_names()
        known = f"{', '.join(BUILT_IN_REWARDS)} or file.py:name"
        check.that("rewards", lambda _: all(each in BUILT_IN_REWARDS or "." in each for each in rewards), known)
        check.that("reward_weights", lambda weights: len(weights) == len(rewards), "one number for each reward")
        if ("pattern" in rewards) != (self.pattern is not None):
            raise UsageError("the reward pattern and objective.pattern go together. Give both.", "objective.pattern")

    def beta_or_default(self) -> float:
        return self.beta or {"simpo": 2.0, "dpo": 0.1}.get(self.name, 0.0)

    def main_metric(self) -> str:
        return "val_reward" if self.name == "grpo" else "val_loss"

    def reward_names(self) -> list[str]:
        return split_names(self.rewards or [])

    def samples_replies(self) -> bool:
        """Whether the run trains on what the model writes, and so reads only prompts."""
        return self.name == "grpo" or (self.name == "distill" and self.on_policy)

    def sequences_per_sample(self) -> int:
        return self.group_size if self.name == "grpo" else 2 if self.name in OBJECTIVES_ON_PAIRS else 1

    def users_code(self) -> dict[str, list[str]]:
        """By option."""
        code = {
            "objective.rewards": [name for name in self.reward_names() if name not in BUILT_IN_REWARDS],
            "objective.tools": split_names(self.tools or []),
        }
        return {option: names for option, names in code.items() if names}


@dataclass
class LogArgs:
    """Weights & Biases names and optimizer diagnostics."""

    project: str | None = None
    """Name of the Weights & Biases project."""
    run: str | None = None
    """Name of the Weights & Biases run."""
    group: str | None = None
    """Name of the Weights & Biases group."""
    diagnostics_interval: int | None = None
    """Steps between optimizer diagnostics: hint quality, inner products and norms. Off by default."""
    diagnostics_per_layer: bool = field(default=False, kw_only=True)
    """Adds each parameter's update-to-weight ratio, gradient norm and hint quality to the diagnostics."""

    def __post_init__(self) -> None:
        _Checks(self, "log.").at_least(1, "diagnostics_interval")


@dataclass
class LossScaleArgs:
    """Dynamic loss scaling for precision 16-mixed. An overflow halves the scale and skips the step."""

    initial: float = 65536.0
    """The loss scale at the first step."""
    floor: float = 1.0
    """The minimum loss scale."""
    window: int = 2000
    """Consecutive steps without an overflow after which the scale doubles."""
    applies_to: Literal["mean", "sum"] = "mean"
    """Whether the scale multiplies each rank's mean loss per token, as in PyTorch, or the summed loss, as in
    metaseq."""

    def __post_init__(self) -> None:
        check = _Checks(self, "loss_scale.")
        check.positive("initial", "floor", "window")
        check.that("floor", lambda floor: floor <= self.initial, f"at most loss_scale.initial ({self.initial})")


@dataclass
class RunArgs:
    """The options that pretraining and finetuning share."""

    model_name: str | None = None
    """An architecture to initialize: a litgpt model such as pythia-14m, gpt2 (to gpt2-xl), opt-125m (-1.3b, -6.7b,
    -175b) or optimist-tiny; else a directory with a config.json; else a Hugging Face name. Defaults to the
    checkpoint's model, or else optimist-tiny."""
    model_config: dict | None = None
    """Fields of litgpt's Config and Optimist's additions. They define a model, or override a named or loaded one. On
    the transformers backend they are keys of config.json, and with model_factory its keyword arguments."""
    model_backend: Literal["auto", "native", "transformers"] = field(default="auto", kw_only=True)
    """The implementation of the model. auto uses the faster native one if it computes exactly what config.json
    describes, and otherwise transformers. A run's checkpoint keeps its backend."""
    model_factory: str | None = field(default=None, kw_only=True)
    """A function that returns a model of your own, as file.py:name. It must be given again to load the checkpoints."""
    rope_scaling: Literal["base", "yarn", "none"] | None = field(default=None, kw_only=True)
    """How the rotary embedding adapts when a run goes beyond its checkpoint's context: by a larger base, by YaRN, or
    not at all. Defaults to base, or to yarn for a model that has it already."""
    revision: str | None = field(default=None, kw_only=True)
    """A branch, tag or commit of the model on Hugging Face. NAME@REVISION means the same."""
    trust_remote_code: bool = field(default=False, kw_only=True)
    """Runs the Python code that comes with a model. It is never saved with a run, so give it each time."""
    tokenizer_dir: str | None = None
    """A tokenizer's directory or Hugging Face name. Defaults to the checkpoint's, or else one trained on the data."""
    out_dir: str | None = None
    """The run directory, for checkpoints and logs. Defaults to a new one under out/."""
    resume: bool | Literal["auto"] | str = False
    """true resumes from the latest checkpoint in out_dir, auto does so if there is one, and a path names a
    checkpoint."""
    mirror: str | bool | None = field(default=None, kw_only=True)
    """A URL, such as s3://bucket/run, to which checkpoints are copied in the background. A run that resumes with no
    checkpoint in out_dir restores them from there. A mirrored run needs it at each launch, or false to turn it off."""
    fresh_optimizer: bool = False
    """Resets the optimizer state when resuming a checkpoint into a new out_dir, which allows another optimizer."""
    reset_data_position: bool = False
    """Resumes from the start of the data, which allows other data in the same run. A requeued job resets the position
    only once. A branch of a pretraining run can change its mixture without this."""
    allow_code_change: bool = field(default=False, kw_only=True)
    """Resumes even if your optimizer, hint or model was edited after the checkpoint. The run records the change."""
    precision: Literal["32-true", "bf16-mixed", "bf16-true", "16-mixed"] | None = None
    """Numerical precision. Defaults to bf16-mixed on a GPU, 16-mixed on a T4 or V100, and otherwise 32-true."""
    accelerator: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """The device type. auto uses CUDA GPUs if there are any. mps, a Mac's GPU, is opt-in and has never been run."""
    devices: int | Literal["auto"] = "auto"
    """Processes per node. auto uses every GPU, or one process on a CPU."""
    num_nodes: int = 1
    """Number of machines in the run."""
    strategy: Literal["auto", "ddp", "fsdp", "hsdp", "federated"] = "auto"
    """ddp replicates the model on every rank, fsdp shards it over all ranks, and hsdp over groups of shard_size. auto
    picks the first of ddp, hsdp and fsdp that fits. With federated, each rank trains on its own data, in rounds."""
    shard_size: int | None = None
    """Number of data- and context-parallel ranks over which hsdp shards the model. Defaults to those of one node."""
    tensor_parallel: int = 1
    """Number of devices over which each layer is split. They process the same samples."""
    pipeline_parallel: int = field(default=1, kw_only=True)
    """Number of devices over which the layers are divided, in stages. They process the same samples. It covers the
    pretraining of native models."""
    pipeline_schedule: Literal["1f1b", "interleaved"] = field(default="1f1b", kw_only=True)
    """interleaved gives each device two stages. That halves its idle time, and doubles the activations it sends."""
    context_parallel: int = field(default=1, kw_only=True)
    """Number of devices over which each sample's tokens are split. They count as one data-parallel rank. It covers
    native models."""
    gradient_predivide: float | None = None
    """Divides gradients by this before summing them over ranks, and by ranks / this afterwards, to avoid overflow."""
    compile: bool | Literal["auto"] = "auto"
    """Applies torch.compile to the model's blocks and the optimizer step. auto does so if the run is long enough."""
    kernel: Literal["auto", "torch", "onednn", "avx2", "triton"] = field(default="auto", kw_only=True)
    """What computes the largest operations. auto takes onednn or avx2 on CPUs whose features make it faster, and
    otherwise torch. triton, for the loss on a GPU, is experimental. A resumed run keeps what auto chose."""
    bf16_activations: bool = field(default=False, kw_only=True)
    """Keeps the residual stream in bf16 under bf16-mixed. It is experimental."""
    fp8: bool = field(default=False, kw_only=True)
    """Computes the blocks' matrix multiplications in fp8, with torchao. It is experimental."""
    seed: int = 42
    """Random seed for the initial weights, the data order, dropout and random scaling."""
    deterministic: bool = False
    """Makes GPU runs reproducible bit for bit, at some cost in speed. CPU runs always are."""
    logger_name: Literal["tensorboard", "wandb", "csv", "none"] = "tensorboard"
    """The logger to use in addition to metrics.jsonl. wandb also writes TensorBoard files."""
    train: TrainArgs = field(default_factory=TrainArgs)
    optim: OptimArgs = field(default_factory=OptimArgs)
    data: DataArgs = field(default_factory=DataArgs)
    eval: EvalArgs = field(default_factory=EvalArgs)
    log: LogArgs = field(default_factory=LogArgs)
    loss_scale: LossScaleArgs = field(default_factory=LossScaleArgs)
    guard: GuardArgs = field(default_factory=GuardArgs)
    federated: FederatedArgs = field(default_factory=FederatedArgs)
    quantize: Literal["bnb.nf4", "bnb.nf4-dq", "bnb.fp4", "bnb.fp4-dq"] | None = field(default=None, kw_only=True)
    """Quantizes the blocks' frozen weights to 4 bits (QLoRA). The -dq variants also quantize the scales."""
    lora: LoraArgs = field(default_factory=LoraArgs, kw_only=True)
    objective: ObjectiveArgs = field(default_factory=ObjectiveArgs, kw_only=True)

    def __post_init__(self) -> None:
        check = _Checks(self, "")
        check.at_least(1, "num_nodes", "shard_size", "tensor_parallel", "pipeline_parallel", "gradient_predivide")
        check.at_least(1, "context_parallel")
        if self.pipeline_parallel > 1:
            check.that("context_parallel", lambda ranks: ranks == 1, "1 with pipeline_parallel")
        check.that("seed", lambda seed: 0 <= seed < 2**32, "from 0 to 4294967295")
        check.that("devices", lambda count: count == "auto" or count >= 1, "at least 1, or auto")
        for name in ("model_name", "tokenizer_dir", "out_dir", "resume", "revision", "mirror"):
            check.that(name, lambda text: text != "", "set or left out")
        check.that("mirror", lambda mirror: mirror is not True, "a URL, a folder or false")
        check.that("model_factory", lambda name: re.fullmatch(r".+\.py:\w+|\w+(\.\w+)+(?<!\.py)", name), "file.py:name")
        if self.resume in (True, "auto") and self.out_dir is None:
            raise UsageError("resume needs --out_dir, the run directory, or a checkpoint's path", "resume")
        if self.eval.part == "test" and self.data.split and not self.data.split_weights()[2]:
            raise UsageError("eval.part is test, but data.split has no third weight. Try 90,5,5.", "eval.part")
        self._check_adapter()
        self._check_objective()
        if self.strategy == "federated":
            if self.train.round_steps is None:
                raise UsageError("strategy federated needs train.round_steps, the local steps per round.", "strategy")
            for name in ("tensor_parallel", "pipeline_parallel", "context_parallel"):
                check.that(name, lambda ranks: ranks == 1, "1 under strategy federated")
            if self.data.stages()[1:]:
                raise UsageError(
                    "data.path has weights that change, which strategy federated cannot follow.", "strategy"
                )
            check.that("mirror", lambda url: not url, "left out under strategy federated, whose ranks save separately")
        if getattr(self.eval, "tasks", None):
            check.that(
                "pipeline_parallel", lambda ranks: ranks == 1, "1 with eval.tasks. Evaluate its checkpoints instead"
            )
        if self.devices != "auto":
            self.check_ranks(self.devices * self.num_nodes)
        if getattr(self.train, "global_batch_size", 1) is None and not getattr(self, "size", None):
            raise UsageError("train.global_batch_size is null, but must be at least 1.", "train.global_batch_size")

    def _check_adapter(self) -> None:
        check = _Checks(self, "")
        if self.quantize and not self.lora.r:
            raise UsageError("quantize freezes the weights, so it needs an adapter. Try --lora.r 8.", "quantize")
        if self.quantize:
            check.that("strategy", lambda name: name not in ("fsdp", "hsdp"), "ddp or federated for 4-bit weights")
        if self.lora.r:
            check.that("model_factory", lambda _: False, "left out with LoRA, which cannot adapt a model of your own")
            for name in ("tensor_parallel", "pipeline_parallel"):
                check.that(name, lambda ranks: ranks == 1, "1 with LoRA. strategy fsdp shards it")

    def _check_objective(self) -> None:
        objective = getattr(self, "objective", None)
        if not isinstance(objective, ObjectiveArgs) or objective.name not in ("grpo", "distill"):
            return
        check = _Checks(self, "")
        for name in ("tensor_parallel", "pipeline_parallel"):
            check.that(name, lambda ranks: ranks == 1, f"1 with {objective.name}. strategy fsdp shards it")
        if objective.samples_replies():
            check.that("strategy", lambda name: name != "federated", "ddp, fsdp or hsdp for a run that samples")
            if self.train.max_tokens:
                message = "train.max_tokens cannot apply: the replies' lengths are not known. Use train.max_steps."
                raise UsageError(message, "train.max_tokens")
            if self.optim.passes_per_step() > 1:
                raise UsageError("the cheating hint cannot apply to a run that samples.", "optim.hint_method")

    def check_ranks(self, ranks: int) -> None:
        if ranks % self.tensor_parallel:
            message = f"tensor_parallel is {self.tensor_parallel}, but must divide devices x num_nodes ({ranks})."
            raise UsageError(message, "tensor_parallel")
        if ranks % self.model_parallel():
            available = f"devices x num_nodes{' / tensor_parallel' if self.tensor_parallel > 1 else ''}"
            name = "pipeline_parallel" if self.pipeline_parallel > 1 else "context_parallel"
            message = f"{name} is {getattr(self, name)}, but must divide {available}"
            raise UsageError(f"{message} ({ranks // self.tensor_parallel}).", name)
        if self.train.global_batch_size is not None:
            self.train.batch_size(ranks // self.model_parallel())

    def parallel_sizes(self) -> tuple[int, int, int]:
        return self.tensor_parallel, self.pipeline_parallel, self.context_parallel

    def model_parallel(self) -> int:
        """The number of ranks that process the same samples."""
        return math.prod(self.parallel_sizes())

    def validation_samples(self) -> int:
        return self.eval.max_samples or (self.eval.max_iters or VALIDATION_BATCHES) * self.train.global_batch_size

    def starting_weights(self) -> str | None:
        raise NotImplementedError

    def trains_on_pairs(self) -> bool:
        return False

    def has_data_per_rank(self) -> bool:
        """Whether each rank trains on files of its own, which other ranks may not be able to read."""
        return self.strategy == "federated"

    def can_shard(self) -> bool:
        return not (self.has_data_per_rank() or self.quantize)


@dataclass
class PretrainArgs(RunArgs):
    """Pretrains a language model on text. With no arguments, runs a small example that needs no download."""

    initial_checkpoint_dir: str | None = None
    """Initial weights: a run's checkpoint, a litgpt or Hugging Face directory, or a Hugging Face name."""
    size: str | None = field(default=None, kw_only=True)
    """The model's parameters, as in 30M or 1.3B. It sets the shape, the batch size, the run's length and the optimizer
    settings, except those that you give. auto measures the machine, and chooses a run that ends by train.max_time."""
    derive_defaults: bool = field(default=True, kw_only=True)
    """Derives the unset learning rates, weight decay, beta1, warmup, schedule and initialization from the model's
    width, the batch size and the run's length. false gives them fixed values, as a published recipe may assume."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check = _Checks(self, "")
        check.that("initial_checkpoint_dir", bool, "set or left out")
        objective = self.objective
        if isinstance(objective, ObjectiveArgs) and (
            objective.samples_replies() or objective.sequences_per_sample() > 1
        ):
            name = "objective.on_policy" if objective.name == "distill" else "objective.name"
            raise UsageError(f"{name} asks for prompts or pairs, which only `optimist finetune` reads.", name)
        check.that("size", lambda size: size == "auto" or parse_size(size), "auto, or from 50K to 1000B, such as 124M")
        for name in ("initial_checkpoint_dir", "model_factory", "model_name") if self.size else ():
            check.that(name, lambda _: False, "left out beside size, which defines a new model")
        if self.lora.r and not (self.initial_checkpoint_dir or self.resume):
            raise UsageError("lora.r needs weights to adapt. Name them with --initial_checkpoint_dir.", "lora.r")

    def starting_weights(self) -> str | None:
        return self.initial_checkpoint_dir


@dataclass
class FinetuneArgs(RunArgs):
    """Finetunes a model on examples."""

    train: TrainArgs = field(default_factory=lambda: TrainArgs(**FINETUNING_BATCH))
    data: ExampleArgs = field(default_factory=ExampleArgs)
    checkpoint_dir: str | None = None
    """The model to finetune: a Hugging Face name, a Hugging Face or litgpt directory, or a run's checkpoint. A PEFT
    adapter is trained further. Defaults to HuggingFaceTB/SmolLM2-135M-Instruct."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check = _Checks(self, "")
        check.that("checkpoint_dir", bool, "set or left out")
        check.that("pipeline_parallel", lambda ranks: ranks == 1, "1 in finetuning. strategy fsdp shards it")
        if self.data.stages()[1:]:
            raise UsageError("data.path has weights that change, which only pretraining supports.", "data.path")
        if self.strategy == "federated" and self.train.max_tokens:
            message = "train.max_tokens cannot apply: participants do not share example lengths. Use train.max_samples."
            raise UsageError(message, "train.max_tokens")

    def trains_on_pairs(self) -> bool:
        return self.objective.name in OBJECTIVES_ON_PAIRS

    def starting_weights(self) -> str | None:
        return self.checkpoint_dir


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def split_names(names: str | list[str]) -> list[str]:
    """From a list, or from text with commas."""
    return [name.strip() for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]


def parse_size(size: str) -> int:
    """Parses text such as 30M or 1.3B. Returns 0 if it is malformed or out of range."""
    match = re.fullmatch(r"(\d{1,13}(?:\.\d+)?(?:E\d\d?)?) ?([KMB]?)", str(size).upper())
    count = float(match[1]) * {"": 1, "K": 1e3, "M": 1e6, "B": 1e9}[match[2]] if match else 0
    return round(count) if 5e4 <= count <= 1e12 else 0


def _parse_split(split: str | list[float]) -> tuple[float, ...]:
    """Returns the three weights of a split, or an empty tuple if it is malformed."""
    try:
        weights = [float(weight) for weight in (split.split(",") if isinstance(split, str) else split)]
    except ValueError:
        return ()
    valid = len(weights) in (2, 3) and weights[0] > 0 and all(0 <= weight < math.inf for weight in weights)
    return (*weights, 0.0)[:3] if valid else ()


def _parse_steps(steps: str | int | list) -> list[range]:
    """Parses text such as 1200-1250,1400. Returns an empty list if it is malformed."""
    parts = ",".join(map(str, steps if isinstance(steps, list) else [steps])).split(",")
    matches = [re.fullmatch(r" *([1-9]\d{0,17}) *(?:- *(\d{1,18}) *)?", part) for part in parts]
    ranges = [range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0) for match in matches]
    return ranges if all(ranges) else []


def _is_corpus(path: Any, may_mix: bool = True) -> bool:
    entries = path if isinstance(path, list) and path else [path]
    if may_mix and all(isinstance(entry, dict) and set(entry) - {"name"} == {"path", "weight"} for entry in entries):
        return all(_parse_weight(entry["weight"]) and _is_corpus(entry["path"], False) for entry in entries)
    return all(isinstance(entry, str | os.PathLike) and entry for entry in entries)


def _parse_weight(weight: Any) -> dict[float, float]:
    """From each fraction of the run to the weight from there on. Empty if it is malformed. JSON's keys are text."""
    given = weight if isinstance(weight, dict) else {0: weight}
    try:
        schedule = {float(fraction): value for fraction, value in given.items()}
    except (TypeError, ValueError):
        return {}
    valid = all(0 <= at < 1 and type(value) in (int, float) and 0 <= value < math.inf for at, value in schedule.items())
    return schedule if valid and len(schedule) == len(given) and any(schedule.values()) else {}


def _is_val_path(path: str | dict) -> bool:
    paths = path.values() if isinstance(path, dict) else ()
    return bool(path) and all(isinstance(each, str | os.PathLike) for each in paths)


def _is_column_map(columns: dict) -> bool:
    types: dict[str, Any] = dict.fromkeys(COLUMN_ROLES, str) | {"options": str | list}
    return all(role in types and isinstance(name, types[role]) for role, name in columns.items())


def _check_group(option: str, group: Any) -> None:
    if not isinstance(group, dict):
        raise UsageError(f"{option} must be a mapping of settings, such as {{name: adamw}}.", "optim.groups")
    for key, value in group.items():
        if key not in _GROUP_SETTINGS:
            raise UsageError(
                f"{option}.{key} is not one of a group's settings: {', '.join(_GROUP_SETTINGS)}.", "optim.groups"
            )
        kind, words = _GROUP_SETTINGS[key]
        if value is not None and (isinstance(value, bool) or not isinstance(value, kind)):
            raise UsageError(f"{option}.{key} is {value!r}, but must be {words}.", "optim.groups")
    if group.get("lr_ratio") is not None and group.get("learning_rate") is not None:
        raise UsageError(f"{option} has both lr_ratio and learning_rate. Keep one.", "optim.groups")


def _is_pattern(text: str) -> bool:
    try:
        return bool(re.compile(text))
    except re.error:
        return False


def _is_date(text: str) -> bool:
    try:
        return datetime.date.fromisoformat(text).isoformat() == text
    except (ValueError, TypeError):
        return False


def _is_encoding(name: str) -> bool:
    try:
        "".encode(name)
    except LookupError:
        return False
    return True


class _Checks:
    """Validates the fields of one group of options. A field that is None passes every check."""

    def __init__(self, group: Any, prefix: str) -> None:
        self.group, self.prefix = group, prefix

    def that(self, name: str, holds: Any, requirement: str) -> None:
        value = getattr(self.group, name)
        if value is not None and not holds(value):
            raise UsageError(f"{self.prefix}{name} is {value!r}, but must be {requirement}.", self.prefix + name)

    def at_least(self, low: int, *names: str) -> None:
        for name in names:
            self.that(name, lambda value: low <= value < math.inf, f"at least {low}")

    def interval(self, name: str) -> None:
        self.that(name, lambda steps: steps == "auto" or steps >= 1, "at least 1")

    def positive(self, *names: str) -> None:
        for name in names:
            self.that(name, lambda value: 0 < value < math.inf, "above 0")

    def at_most_one(self, *names: str) -> None:
        given = [self.prefix + name for name in names if getattr(self.group, name) is not None]
        if len(given) > 1:
            raise UsageError(f"{given[0]} and {given[1]} are mutually exclusive. Keep one.", given[0])
