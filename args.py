"""Every argument of a run, with its checks and the batch arithmetic.

A field's docstring is its `--help`. This module does not import torch, so help and argument errors are instant.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

CONFIG_FORMAT_VERSION = 1
DEFAULT_WARMUP_STEPS = 100

WARMUP_UNITS = ("lr_warmup_steps", "lr_warmup_samples", "lr_warmup_fraction")
DECAY_UNITS = ("lr_decay_steps", "lr_decay_samples")
LENGTH_LIMITS = ("max_steps", "max_tokens", "max_samples", "epochs")
LORA_TARGETS = ("query", "key", "value", "projection", "mlp", "head")
COLUMN_ROLES: tuple[str, ...] = (
    "messages",
    "question",
    "options",
    "answer",
    "instruction",
    "input",
    "output",
    "system",
)
COLUMN_ROLES += ("prompt", "completion", "text")


class UsageError(ValueError):
    """Bad input. The message names the option or the file, and the mend."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


@dataclass
class TrainArgs:
    """The batch, the run's length and the schedule's stages. Intervals count optimizer steps."""

    save_interval: int | None = 1000
    """Steps between checkpoints. The last step is always saved."""
    log_interval: int = 1
    """Steps between lines of metrics."""
    global_batch_size: int = 64
    """Samples per optimizer step, over all devices. It is exact on every layout."""
    micro_batch_size: int | Literal["auto"] = 4
    """The most samples that one device takes at once. It changes memory and speed, not the result. auto takes
    the fastest that fits."""
    lr_warmup_steps: int | None = DEFAULT_WARMUP_STEPS
    """Steps of linear warm-up."""
    epochs: int | None = None
    """Ends the run after this many passes over the data. With no limit at all, a run makes one pass."""
    max_tokens: int | None = None
    """Ends the run at the last whole step within this many tokens."""
    max_steps: int | None = None
    """Ends the run after this many steps."""
    max_seq_length: int | None = None
    """Targets per sample, or in finetuning the most. By default the model's context length."""
    tie_embeddings: bool | None = None
    """Whether the head shares the embedding's weights. By default as the model or its checkpoint has it."""
    max_samples: int | None = None
    """Ends the run at the last whole step within this many samples."""
    max_time: float | None = None
    """Saves and stops, with exit status 75, after this many seconds. It does not shorten the schedule."""
    lr_warmup_fraction: float | None = None
    """The warm-up as a share of the run's steps."""
    lr_warmup_samples: int | None = None
    """The warm-up in samples."""
    lr_decay_steps: int | None = None
    """The step at which the rate reaches min_lr. By default the last one."""
    lr_decay_samples: int | None = None
    """The same in samples."""
    batch_ramp: list[int] | None = None
    """[start, increment, samples]: grows the batch from start to global_batch_size over that many samples."""
    activation_checkpointing: bool = False
    """Computes each block's activations again in the backward pass, to save memory."""
    goldfish_k: int | None = None
    """Leaves one target in this many out of the loss, the same ones wherever a passage recurs, against recitation."""
    round_steps: int | None = None
    """The steps that each participant of a federated run takes alone between averagings."""
    keep_checkpoints: int | None = 5
    """How many of the newest step-* folders to keep. null keeps all."""
    save_in_background: bool = True
    """Trains on while a checkpoint is written, from a copy in the host's memory."""
    skip_steps: str | int | list | None = None
    """Steps whose samples are passed over, such as 1200-1250,1400. A range includes both ends."""
    stall_timeout: float | None = 1800.0
    """Ends the run, with exit status 1, after this many seconds without a finished pass. null waits for ever."""
    max_skipped_steps: int = 20
    """Stops the run when this many steps in a row were skipped for a gradient that is not finite or above max_norm."""

    def __post_init__(self) -> None:
        if self.lr_warmup_steps == DEFAULT_WARMUP_STEPS and any(getattr(self, u) is not None for u in WARMUP_UNITS[1:]):
            self.lr_warmup_steps = None
        check = _Checks(self, "train.")
        check.at_least(1, "save_interval", "log_interval", "global_batch_size", "max_seq_length", *LENGTH_LIMITS)
        check.at_least(1, "keep_checkpoints", "max_skipped_steps", "round_steps", *DECAY_UNITS)
        check.at_least(2, "goldfish_k")
        check.that("skip_steps", _step_ranges, "steps from 1 or ranges of them, such as 1200-1250,1400")
        check.at_least(0, *WARMUP_UNITS)
        check.positive("max_time", "stall_timeout")
        check.that("lr_warmup_fraction", lambda share: share <= 1, "at most 1")
        check.that("micro_batch_size", lambda size: size == "auto" or size >= 1, "at least 1, or auto")
        check.that(
            "batch_ramp",
            lambda ramp: len(ramp) == 3 and min(ramp) >= 1 and ramp[0] <= self.global_batch_size,
            f"[start, increment, samples], all positive, with a start of at most {self.global_batch_size}",
        )
        check.at_most_one(*WARMUP_UNITS)
        check.at_most_one(*DECAY_UNITS)

    def batch_size(self, devices: int, num_nodes: int = 1) -> int:
        """The most samples that a data-parallel rank takes in one step."""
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
        """The most micro-batches that a data-parallel rank takes in one step."""
        if self.micro_batch_size == "auto":
            raise UsageError("train.micro_batch_size is still 'auto': a run resolves it when it starts")
        return ceil_div(self.batch_size(devices, num_nodes), self.micro_batch_size)

    def skips(self, step: int) -> bool:
        return self.skip_steps is not None and any(step in steps for steps in _step_ranges(self.skip_steps))

    def global_batch_size_after(self, samples: int) -> int:
        """The size of the step that follows `samples` consumed samples."""
        if self.batch_ramp is None:
            return self.global_batch_size
        start, increment, ramp_samples = self.batch_ramp
        increments = samples * (self.global_batch_size - start) // (increment * ramp_samples)
        return min(self.global_batch_size, start + increment * increments)


@dataclass
class OptimArgs:
    """The optimizer and its rate."""

    name: str = "adamw"
    """oftrl, ftrl, aoftrl, omd, oomd, aoomd, ogd, eg, omuon, muon, adamw (or adam), nadam, sgd, sgdm, adamw8bit, a
    class path such as torch.optim.RMSprop, or file.py:Class. Pretraining takes omuon, and finetuning adamw."""
    learning_rate: float = 1e-5
    """The peak rate."""
    min_lr: float | None = None
    """The rate at the end of the decay. By default a tenth of the peak."""
    embedding_lr_ratio: float | None = None
    """The rate of the embeddings, as a multiple of the others'. By default 1."""
    head_lr_ratio: float | None = None
    """The same for the head, and for an embedding that is tied to it."""
    weight_decay: float = 0.02
    """Decay of the tensors that have two or more dimensions."""
    beta1: float | None = None
    """Discount of past gradients. By default 0.9, and 0.99 for ftrl and eg."""
    beta2: float | None = None
    """Discount of past squared gradients. By default 0.95, and 0.9801 for ftrl and eg."""
    max_norm: float | None = None
    """Clips the gradient to this l2 norm."""
    skip_above_max_norm: bool = False
    """Skips a step whose gradient exceeds max_norm, instead of clipping it."""
    schedule: Literal["cosine", "linear", "polynomial", "wsd", "constant"] = "cosine"
    """The shape of the decay."""
    decay_power: float | None = None
    """The power of the linear and polynomial schedules. By default 1."""
    decay_fraction: float | None = None
    """The share of the time after warm-up over which wsd decays. By default 0.2."""
    beta3: float | None = None
    """The weight of the past in the hints that blend. By default 0.9."""
    eps: float | None = None
    """Added to the root in a divisor. By default 1e-8."""
    eps_root: float | None = None
    """Added under the root in a divisor. By default 0."""
    hint_method: int | str | None = None
    """The guess at the next gradient: 0 to 20, a name, cheating, or file.py:function. By default the learner's own."""
    cheat_batch: Literal["next", "fresh", "same"] | None = None
    """The cheating hint's second batch. By default next, the one that the next step trains on."""
    random_scaling: Literal["none", "exponential", "uniform"] | None = None
    """Scales each update by a draw from Exp(1) or U(0, 2)."""
    state_bits: Literal[8, 32] | None = None
    """8 keeps the state of ftrl and oftrl quantized, through bitsandbytes. The others have no 8-bit state."""
    lr_scaling: Literal["linear", "sqrt"] | None = None
    """Scales the peak and min_lr by global_batch_size / reference_batch_size, or by its root."""
    reference_batch_size: int | None = None
    """The global batch for which learning_rate was tuned."""
    init_args: dict | None = None
    """Further arguments of the optimizer's class, such as c, correlation and mu."""

    def __post_init__(self) -> None:
        check = _Checks(self, "optim.")
        check.at_least(0, "learning_rate", "min_lr", "weight_decay", "eps", "eps_root")
        check.at_least(1, "reference_batch_size")
        check.positive("max_norm", "decay_power", "embedding_lr_ratio", "head_lr_ratio")
        check.that("decay_fraction", lambda share: 0 < share <= 1, "above 0 and at most 1")
        check.that("beta3", lambda beta: 0 <= beta <= 1, "from 0 to 1")
        for name in ("beta1", "beta2"):
            check.that(name, lambda beta: 0 <= beta < 1, "at least 0 and below 1")
        check.that(
            "min_lr",
            lambda floor: floor <= self.learning_rate,
            f"at most optim.learning_rate ({self.learning_rate}), or the decay would raise the rate",
        )
        if self.lr_scaling and self.reference_batch_size is None:
            raise UsageError("optim.lr_scaling needs optim.reference_batch_size", "optim.lr_scaling")

    def passes_per_step(self) -> int:
        return 2 if self.hint_method == "cheating" else 1

    def rates(self, global_batch_size: int) -> tuple[float, float]:
        """The peak and the floor of the schedule."""
        factor = 1.0
        if self.lr_scaling and self.reference_batch_size:
            factor = (global_batch_size / self.reference_batch_size) ** {"linear": 1, "sqrt": 0.5}[self.lr_scaling]
        floor = self.learning_rate / 10 if self.min_lr is None else self.min_lr
        return self.learning_rate * factor, floor * factor


@dataclass
class DataArgs:
    """The corpus. A text file is one document, and so is a row of any other format."""

    default_split: ClassVar[tuple[float, ...]] = (98.0, 2.0, 0.0)

    path: str | list | None = None
    """A file, a folder, a glob or a list of them, plain or compressed with gzip or zstd. A list of {path, weight} is a
    mixture. By default the source of Python's standard library, or in finetuning a few model-written examples."""
    val_path: str | dict | None = None
    """Validation data, or a mapping from names to paths. By default a part of the corpus."""
    split: str | list[float] | None = None
    """Weights of consecutive ranges of documents for training, validation and test. By default 98,2,0, and in
    finetuning 95,5,0."""
    format: Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet"] = "auto"
    """The files' format. auto goes by their names."""
    text_column: str = "text"
    """The column that holds the text."""
    encoding: str = "utf-8"
    """The encoding of files that are not UTF-8 and have no byte-order mark."""
    quoted: bool = True
    """Whether quotation marks enclose cells of CSV and TSV files, as in spreadsheets, or are part of the text."""
    shuffle: bool = True
    """false trains on the samples in the order of the files."""
    cache_dir: str | None = None
    """Where tokens and converted models are kept. By default $OPTIMIST_CACHE, or else ~/.cache/optimist."""

    def __post_init__(self) -> None:
        check = _Checks(self, "data.")
        check.that("path", _is_corpus, "a path, a list of paths, or a list of {path, weight} with weights above 0")
        check.that("encoding", _is_encoding, "the name of a text encoding, such as cp1252")
        check.that(
            "val_path",
            lambda path: bool(path) and all(isinstance(p, str) for p in (path.values() if type(path) is dict else ())),
            "a path, or a mapping from names to paths",
        )
        check.that("split", _weights, "two or three weights such as 950,50,0, none negative and the first positive")
        check.at_most_one("val_path", "split")

    def mixture(self) -> list[tuple[str | list[str] | None, float]]:
        """Each corpus and its weight. Most runs have one."""
        if isinstance(self.path, list) and isinstance(self.path[0], dict):
            return [(entry["path"], entry["weight"]) for entry in self.path]
        return [(self.path, 1.0)]

    def split_weights(self) -> tuple[float, ...]:
        """The weights of the training, validation and test parts."""
        if self.split is None:
            return (1.0, 0.0, 0.0) if self.val_path else self.default_split
        return _weights(self.split)


@dataclass
class ExampleArgs(DataArgs):
    """The examples: instructions, prompts and completions, chats, multiple choice or plain text."""

    default_split = (95.0, 5.0, 0.0)

    shape: Literal["auto", "chat", "choice", "instruction", "completion", "text"] = "auto"
    """What the records are. auto goes by each file's columns."""
    columns: dict | None = None
    """Your columns' names by role, as in --data.columns.output Reply. The roles are messages; question, options (one
    column or a list), answer; instruction, input, output; system; prompt, completion; text."""
    answer_form: Literal["auto", "letter", "text", "from_0", "from_1"] = "auto"
    """How multiple-choice answers are written. auto takes the one form that fits the whole file, or asks."""
    prompt_style: str = "auto"
    """How an instruction becomes a prompt: chat (the model's template), plain, or a style of litgpt's such as alpaca.
    auto takes the checkpoint's style, or else its template, or else alpaca."""
    mask_prompt: bool = True
    """Whether the loss covers the replies only."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _Checks(self, "data.").that(
            "columns",
            lambda named: all(
                role in COLUMN_ROLES and (isinstance(name, str) or (role == "options" and isinstance(name, list)))
                for role, name in named.items()
            ),
            f"a mapping to column names from some of {', '.join(COLUMN_ROLES)}",
        )


@dataclass
class LoraArgs:
    """Low-rank adapters. They alone are trained and saved."""

    r: int = 0
    """The rank. 0 finetunes the whole model instead."""
    alpha: float = 16.0
    """An adapter's output is multiplied by alpha / r."""
    dropout: float = 0.0
    """Dropout on an adapter's input."""
    query: bool = True
    """Whether to adapt attention's queries."""
    key: bool = False
    """Whether to adapt attention's keys."""
    value: bool = True
    """Whether to adapt attention's values."""
    projection: bool = False
    """Whether to adapt attention's output."""
    mlp: bool = False
    """Whether to adapt the MLP's matrices."""
    head: bool = False
    """Whether to adapt the head."""

    def __post_init__(self) -> None:
        check = _Checks(self, "lora.")
        check.at_least(0, "r")
        check.positive("alpha")
        check.that("dropout", lambda rate: 0 <= rate < 1, "at least 0 and below 1")
        if self.r and not any(getattr(self, target) for target in LORA_TARGETS):
            raise UsageError(f"LoRA has nothing to adapt. Set one of lora.{', lora.'.join(LORA_TARGETS)}.", "lora.r")


@dataclass
class FederatedArgs:
    """How a federated run ends a round."""

    weighting: Literal["tokens", "equal"] = "tokens"
    """A participant's weight in the average: the targets that it trained on in the round, or the same for all."""
    outer_optimizer: Literal["sgd", "nesterov", "adam"] | None = None
    """Takes the averaged change as a negative gradient, as DiLoCo does with nesterov. By default it is just applied."""
    outer_learning_rate: float = 0.7
    """The outer optimizer's rate."""
    outer_momentum: float = 0.9
    """The momentum of nesterov, and adam's beta1."""

    def __post_init__(self) -> None:
        check = _Checks(self, "federated.")
        check.positive("outer_learning_rate")
        check.that("outer_momentum", lambda beta: 0 < beta < 1, "above 0 and below 1")


@dataclass
class GuardArgs:
    """The spike guard. It skips steps that are far out of line, and rolls back when they go on."""

    enabled: bool = False
    """Whether to guard the run."""
    window: int = 50
    """How many of the latest good steps make up the usual range."""
    threshold: float = 6.0
    """How many deviations above their median a loss or a gradient norm must be to be a spike."""
    patience: int = 5
    """Spikes in a row after which the run rolls back to its last good checkpoint."""
    max_rollbacks: int = 3
    """The run fails when it needs more."""
    lr_factor: float = 1.0
    """Each rollback multiplies the rest of the schedule by this."""

    def __post_init__(self) -> None:
        check = _Checks(self, "guard.")
        check.at_least(5, "window")
        check.at_least(1, "patience")
        check.at_least(0, "max_rollbacks")
        check.positive("threshold")
        check.that("lr_factor", lambda factor: 0 < factor <= 1, "above 0 and at most 1")


@dataclass
class EvalArgs:
    """Validation."""

    interval: int | None = 1000
    """Steps between validations."""
    max_iters: int = 100
    """The most global batches that a validation covers. They are the same on every layout and for every seed."""
    initial_validation: bool = False
    """Whether to validate before the first step. It is logged as step 0."""
    final_validation: bool = True
    """Whether to validate after the last step."""
    max_samples: int | None = None
    """The most samples that a validation covers, in place of max_iters."""
    part: Literal["val", "test"] = "val"
    """The part of data.split to validate on."""
    max_new_tokens: int = 100
    """The length of the sample that is generated at the end. 0 generates none."""
    keep_best: str | None = None
    """Keeps as best/ the checkpoint with the best value of this metric: val_loss, val_accuracy or val_loss/NAME."""
    patience: int | None = None
    """Ends the run after this many validations without a new best. It keeps best/, by default by val_loss."""

    def __post_init__(self) -> None:
        check = _Checks(self, "eval.")
        check.at_least(1, "interval", "max_iters", "max_samples", "patience")
        check.at_least(0, "max_new_tokens")
        check.that(
            "keep_best", lambda name: name.partition("/")[0] in ("val_loss", "val_accuracy"), "val_loss or val_accuracy"
        )

    def best_metric(self) -> str | None:
        return self.keep_best or ("val_loss" if self.patience else None)


@dataclass
class LogArgs:
    """What is logged, and under which names."""

    project: str | None = None
    """The Weights & Biases project."""
    run: str | None = None
    """The Weights & Biases run's name."""
    group: str | None = None
    """The Weights & Biases group."""
    diagnostics_interval: int | None = None
    """Steps between optimizer diagnostics: the hint's quality, inner products and norms. By default there are none."""

    def __post_init__(self) -> None:
        _Checks(self, "log.").at_least(1, "diagnostics_interval")


@dataclass
class LossScaleArgs:
    """The dynamic loss scale of 16-mixed. An overflow halves it and skips the step."""

    initial: float = 65536.0
    """The first scale."""
    floor: float = 1.0
    """The lowest scale."""
    window: int = 2000
    """Steps without an overflow after which the scale doubles."""
    applies_to: Literal["mean", "sum"] = "mean"
    """The loss that the scale multiplies: a rank's mean over its tokens, as in torch, or their sum, as in metaseq."""

    def __post_init__(self) -> None:
        check = _Checks(self, "loss_scale.")
        check.positive("initial", "floor", "window")
        check.that("floor", lambda floor: floor <= self.initial, f"at most loss_scale.initial ({self.initial})")


@dataclass
class RunArgs:
    """What pretraining and finetuning share."""

    model_name: str | None = None
    """A litgpt model, such as pythia-14m, or one of ours: gpt2 (to gpt2-xl), opt-125m (-1.3b, -6.7b, -175b)
    and optimist-tiny. By default the checkpoint's, or else optimist-tiny."""
    model_config: dict | None = None
    """Fields of litgpt's Config, and of ours. Alone it defines a model; beside a name or a checkpoint it amends it."""
    tokenizer_dir: str | None = None
    """A tokenizer's folder or Hugging Face name. By default the checkpoint's, or else one trained on the corpus."""
    out_dir: str | None = None
    """The run's folder. By default a new one under out/."""
    resume: bool | Literal["auto"] | str = False
    """true goes on from out_dir's newest checkpoint, auto does so if it has one, and a path goes on from that one."""
    fresh_optimizer: bool = False
    """When a checkpoint branches into a new out_dir, starts the optimizer afresh. It may then be another one."""
    reset_data_position: bool = False
    """Resumes from the start of the data, which may then be other data. A requeued job does so only once."""
    precision: Literal["32-true", "bf16-mixed", "bf16-true", "16-mixed"] | None = None
    """By default bf16-mixed on a GPU that has it, and else 32-true."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes CUDA GPUs if there are any."""
    devices: int | Literal["auto"] = "auto"
    """Processes per node. auto takes every GPU, or one process on a CPU."""
    num_nodes: int = 1
    """The number of machines."""
    strategy: Literal["auto", "ddp", "fsdp", "hsdp", "federated"] = "auto"
    """ddp keeps the whole model on every rank, fsdp shards it over all, and hsdp over each shard_size of them. auto
    takes the first of ddp, hsdp and fsdp that fits. Under federated each rank trains on its own data, in rounds."""
    shard_size: int | None = None
    """The data-parallel ranks over which hsdp shards. By default a node's."""
    tensor_parallel: int = 1
    """The devices over which each layer is split. They take the same samples."""
    gradient_predivide: float | None = None
    """Divides gradients by this before they are summed over ranks, and by the rest of the ranks' number after."""
    compile: bool | Literal["auto"] = "auto"
    """Whether to compile the model's blocks and the optimizer's step. auto compiles each where the run repays it."""
    seed: int = 42
    """Decides the initial weights, the order of the data, dropout and random scaling."""
    deterministic: bool = False
    """Makes a GPU repeat bit for bit, at some cost in speed. A CPU always does."""
    logger_name: Literal["tensorboard", "wandb", "csv", "none"] = "tensorboard"
    """Where metrics go besides metrics.jsonl. wandb writes TensorBoard's files too."""
    train: TrainArgs = field(default_factory=TrainArgs)
    optim: OptimArgs = field(default_factory=OptimArgs)
    data: DataArgs = field(default_factory=DataArgs)
    eval: EvalArgs = field(default_factory=EvalArgs)
    log: LogArgs = field(default_factory=LogArgs)
    loss_scale: LossScaleArgs = field(default_factory=LossScaleArgs)
    guard: GuardArgs = field(default_factory=GuardArgs)
    federated: FederatedArgs = field(default_factory=FederatedArgs)

    def __post_init__(self) -> None:
        check = _Checks(self, "")
        check.at_least(1, "num_nodes", "shard_size", "tensor_parallel", "gradient_predivide")
        check.that("seed", lambda seed: 0 <= seed < 2**32, "from 0 to 4294967295")
        check.that("devices", lambda count: count == "auto" or count >= 1, "at least 1, or auto")
        for name in ("model_name", "tokenizer_dir", "out_dir", "resume"):
            check.that(name, lambda text: text != "", "set or left out")
        if self.resume in (True, "auto") and self.out_dir is None:
            raise UsageError("resume needs --out_dir, the run's folder, or a checkpoint's path", "resume")
        if self.eval.part == "test" and not self.data.split_weights()[2]:
            raise UsageError("eval.part is test, but data.split has no third weight. Try 90,5,5.", "eval.part")
        if self.strategy == "federated":
            if self.train.round_steps is None:
                raise UsageError(
                    "strategy federated needs train.round_steps, the steps between averagings.", "strategy"
                )
            check.that("tensor_parallel", lambda ranks: ranks == 1, "1 under strategy federated")
        if self.devices != "auto":
            self.check_ranks(self.devices * self.num_nodes)

    def check_ranks(self, ranks: int) -> None:
        if ranks % self.tensor_parallel:
            raise UsageError(
                f"tensor_parallel is {self.tensor_parallel}, and must divide devices x num_nodes, which is {ranks}.",
                "tensor_parallel",
            )
        self.train.batch_size(ranks // self.tensor_parallel)

    def validation_samples(self) -> int:
        return self.eval.max_samples or self.eval.max_iters * self.train.global_batch_size

    def starting_weights(self) -> str | None:
        raise NotImplementedError

    def has_data_per_rank(self) -> bool:
        """Whether each rank trains on files of its own, which the others may be unable to see."""
        return self.strategy == "federated"

    def can_shard(self) -> bool:
        return not self.has_data_per_rank()


@dataclass
class PretrainArgs(RunArgs):
    """Trains a language model on text. With no arguments it runs a small example that needs no download."""

    initial_checkpoint_dir: str | None = None
    """Weights to start from: a run's checkpoint, a litgpt or Hugging Face folder, or a Hugging Face name."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _Checks(self, "").that("initial_checkpoint_dir", bool, "set or left out")

    def starting_weights(self) -> str | None:
        return self.initial_checkpoint_dir


@dataclass
class FinetuneArgs(RunArgs):
    """Finetunes a model on examples. With no arguments it runs a short LoRA example."""

    data: ExampleArgs = field(default_factory=ExampleArgs)
    checkpoint_dir: str | None = None
    """The model: a Hugging Face name, a Hugging Face or litgpt folder, or a run's checkpoint."""
    quantize: Literal["bnb.nf4", "bnb.nf4-dq", "bnb.fp4", "bnb.fp4-dq"] | None = None
    """Holds the blocks' frozen matrices in 4 bits, which makes LoRA QLoRA. dq quantizes their scales too."""
    lora: LoraArgs = field(default_factory=LoraArgs)

    def __post_init__(self) -> None:
        super().__post_init__()
        check = _Checks(self, "")
        check.that("checkpoint_dir", bool, "set or left out")
        if self.quantize and not self.lora.r:
            raise UsageError("quantize freezes the weights, so it needs an adapter. Try --lora.r 8.", "quantize")
        if self.quantize:
            check.that("strategy", lambda name: name not in ("fsdp", "hsdp"), "ddp or federated for 4-bit weights")
        if self.lora.r:
            check.that("tensor_parallel", lambda ranks: ranks == 1, "1 with LoRA. strategy fsdp shards it")
        if self.strategy == "federated" and self.train.max_tokens:
            raise UsageError(
                "train.max_tokens cannot apply: participants do not share their examples' lengths. "
                "Use train.max_samples.",
                "train.max_tokens",
            )

    def starting_weights(self) -> str | None:
        return self.checkpoint_dir

    def can_shard(self) -> bool:
        return super().can_shard() and not self.quantize


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def split_evenly(samples: range, parts: int) -> list[range]:
    """Consecutive parts whose sizes differ by at most one, the larger first."""
    size, larger = divmod(len(samples), parts)
    bounds = [part * size + min(part, larger) for part in range(parts + 1)]
    return [samples[bounds[part] : bounds[part + 1]] for part in range(parts)]


def micro_batches(samples: range, rank: int, ranks: int, micro_batch_size: int) -> list[range]:
    """A rank's share of a step's samples, in the fewest, most even micro-batches. An idle rank has none."""
    share = split_evenly(samples, ranks)[rank]
    return split_evenly(share, ceil_div(len(share), micro_batch_size)) if share else []


def _weights(split: str | list[float]) -> tuple[float, ...]:
    """The three weights of a split, or nothing where it is malformed."""
    try:
        weights = [float(weight) for weight in (split.split(",") if isinstance(split, str) else split)]
    except ValueError:
        return ()
    valid = len(weights) in (2, 3) and weights[0] > 0 and all(0 <= weight < math.inf for weight in weights)
    return (*weights, 0.0)[:3] if valid else ()


def _step_ranges(steps: str | int | list) -> list[range]:
    """Nothing where they are malformed."""
    parts = ",".join(map(str, steps if isinstance(steps, list) else [steps])).split(",")
    matches = [re.fullmatch(r" *([1-9]\d{0,17}) *(?:- *(\d{1,18}) *)?", part) for part in parts]
    ranges = [range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0) for match in matches]
    return ranges if all(ranges) else []


def _is_corpus(path: Any, may_mix: bool = True) -> bool:
    entries = path if isinstance(path, list) and path else [path]
    if may_mix and all(isinstance(entry, dict) and set(entry) == {"path", "weight"} for entry in entries):
        weights_are_numbers = all(type(entry["weight"]) in (int, float) for entry in entries)
        return weights_are_numbers and all(0 < e["weight"] < math.inf and _is_corpus(e["path"], False) for e in entries)
    return all(isinstance(entry, str) and entry for entry in entries)


def _is_encoding(name: str) -> bool:
    try:
        "".encode(name)
    except LookupError:
        return False
    return True


class _Checks:
    """Checks of one group's fields. A field that is None passes them all."""

    def __init__(self, group: Any, prefix: str) -> None:
        self.group, self.prefix = group, prefix

    def that(self, name: str, holds: Any, requirement: str) -> None:
        value = getattr(self.group, name)
        if value is not None and not holds(value):
            raise UsageError(f"{self.prefix}{name} is {value!r}, but must be {requirement}.", self.prefix + name)

    def at_least(self, low: int, *names: str) -> None:
        for name in names:
            self.that(name, lambda value: low <= value < math.inf, f"at least {low}")

    def positive(self, *names: str) -> None:
        for name in names:
            self.that(name, lambda value: 0 < value < math.inf, "above 0")

    def at_most_one(self, *names: str) -> None:
        given = [self.prefix + name for name in names if getattr(self.group, name) is not None]
        if len(given) > 1:
            raise UsageError(f"{given[0]} and {given[1]} say the same thing in two ways. Keep one.", given[0])
