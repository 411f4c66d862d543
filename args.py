"""Every argument of a run, with its checks and the batch arithmetic.

A field's docstring is its `--help`. This module does not import torch, so help and argument errors are instant.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

CONFIG_FORMAT_VERSION = 1
DEFAULT_WARMUP_STEPS = 100
DEFAULT_SPLIT = (98.0, 2.0, 0.0)

WARMUP_UNITS = ("lr_warmup_steps", "lr_warmup_samples", "lr_warmup_fraction")
DECAY_UNITS = ("lr_decay_steps", "lr_decay_samples")
LENGTH_LIMITS = ("max_steps", "max_tokens", "max_samples", "epochs")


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
    """Targets per sample. By default the model's context length."""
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
    keep_checkpoints: int | None = None
    """How many step-* folders to keep. By default all."""
    max_skipped_steps: int = 20
    """Stops the run when this many steps in a row were skipped."""

    def __post_init__(self) -> None:
        if self.lr_warmup_steps == DEFAULT_WARMUP_STEPS and any(getattr(self, u) is not None for u in WARMUP_UNITS[1:]):
            self.lr_warmup_steps = None
        check = _Checks(self, "train.")
        check.at_least(1, "save_interval", "log_interval", "global_batch_size", "max_seq_length", *LENGTH_LIMITS)
        check.at_least(1, "keep_checkpoints", "max_skipped_steps", *DECAY_UNITS)
        check.at_least(0, *WARMUP_UNITS)
        check.positive("max_time")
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
    """oftrl, ftrl, aoftrl, omd, oomd, aoomd, ogd, eg, omuon, muon, adamw, nadam, sgd, sgdm, adamw8bit, a class path
    such as torch.optim.RMSprop, or file.py:Class."""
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
    """8 keeps the state of ftrl and oftrl quantized, through bitsandbytes."""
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

    def rates(self, global_batch_size: int) -> tuple[float, float]:
        """The peak and the floor of the schedule."""
        factor = 1.0
        if self.lr_scaling and self.reference_batch_size:
            factor = (global_batch_size / self.reference_batch_size) ** {"linear": 1, "sqrt": 0.5}[self.lr_scaling]
        floor = self.learning_rate / 10 if self.min_lr is None else self.min_lr
        return self.learning_rate * factor, floor * factor


@dataclass
class DataArgs:
    """The corpus. A text file is one document, and so is a row of JSONL or Parquet."""

    path: str | list | None = None
    """A file, a folder, a glob or a list of them, plain or compressed with gzip or zstd. A list of {path, weight} is a
    mixture. By default the source of Python's standard library."""
    val_path: str | dict | None = None
    """Validation data, or a mapping from names to paths. By default a part of the corpus."""
    split: str | list[float] | None = None
    """Weights of consecutive ranges of documents for training, validation and test. By default 98,2,0."""
    format: Literal["auto", "text", "jsonl", "parquet"] = "auto"
    """The files' format. auto goes by their names."""
    text_column: str = "text"
    """The column of JSONL and Parquet files that holds the text."""
    encoding: str = "utf-8"
    """The encoding of files that have no byte-order mark."""
    cache_dir: str | None = None
    """Where tokenized corpora are kept. By default $OPTIMIST_CACHE, or else ~/.cache/optimist."""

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
            return (1.0, 0.0, 0.0) if self.val_path else DEFAULT_SPLIT
        return _weights(self.split)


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

    def __post_init__(self) -> None:
        check = _Checks(self, "eval.")
        check.at_least(1, "interval", "max_iters", "max_samples")
        check.at_least(0, "max_new_tokens")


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
class PretrainArgs:
    """Trains a language model on text. With no arguments it runs a small example that needs no download."""

    model_name: str | None = None
    """A litgpt model, such as pythia-14m, or one of ours: gpt2 (to gpt2-xl), opt-125m (to opt-175b), optimist-tiny."""
    model_config: dict | None = None
    """Fields of litgpt's Config, and of ours. Alone it defines a model; beside model_name it amends it."""
    tokenizer_dir: str | None = None
    """A tokenizer's folder or Hugging Face name. By default the checkpoint's, or else one trained on the corpus."""
    initial_checkpoint_dir: str | None = None
    """Weights to start from: a run's checkpoint, a litgpt or Hugging Face folder, or a Hugging Face name."""
    out_dir: str | None = None
    """The run's folder. By default a new one under out/."""
    resume: bool | Literal["auto"] | str = False
    """true goes on from out_dir's newest checkpoint, auto does so if it has one, and a path goes on from that one."""
    fresh_optimizer: bool = False
    """When a checkpoint branches into a new out_dir, starts the optimizer afresh. It may then be another one."""
    precision: Literal["32-true", "bf16-mixed", "bf16-true", "16-mixed"] | None = None
    """By default bf16-mixed on a GPU that has it, and else 32-true."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes CUDA GPUs if there are any."""
    devices: int | Literal["auto"] = "auto"
    """Processes per node. auto takes every GPU, or one process on a CPU."""
    num_nodes: int = 1
    """The number of machines."""
    strategy: Literal["auto", "ddp", "fsdp", "hsdp"] = "auto"
    """ddp keeps the whole model on every rank, fsdp shards it over all, and hsdp over each shard_size of them. auto
    takes the first of ddp, hsdp and fsdp that fits."""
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

    def __post_init__(self) -> None:
        check = _Checks(self, "")
        check.at_least(1, "num_nodes", "shard_size", "tensor_parallel", "gradient_predivide")
        check.that("seed", lambda seed: 0 <= seed < 2**32, "from 0 to 4294967295")
        check.that("devices", lambda count: count == "auto" or count >= 1, "at least 1, or auto")
        for name in ("model_name", "tokenizer_dir", "initial_checkpoint_dir", "out_dir", "resume"):
            check.that(name, lambda text: text != "", "set or left out")
        if self.resume in (True, "auto") and self.out_dir is None:
            raise UsageError("resume needs --out_dir, the run's folder, or a checkpoint's path", "resume")
        if self.eval.part == "test" and not self.data.split_weights()[2]:
            raise UsageError("eval.part is test, but data.split has no third weight. Try 90,5,5.", "eval.part")
        if self.devices != "auto":
            self.check_ranks(self.devices * self.num_nodes)

    def check_ranks(self, ranks: int) -> None:
        if ranks % self.tensor_parallel:
            raise UsageError(
                f"tensor_parallel is {self.tensor_parallel}, and must divide devices x num_nodes, which is {ranks}.",
                "tensor_parallel",
            )
        self.train.batch_size(ranks // self.tensor_parallel)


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
