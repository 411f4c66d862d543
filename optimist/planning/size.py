"""`--size`: a model's shape, batch size and run length from its number of parameters."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from args import LENGTH_LIMITS, PretrainArgs, RunArgs, UsageError, ceil_div, parse_size
from optimist.config.defaults import Derived
from optimist.data.tokenizer import Tokenizer
from optimist.model.native.catalog import LLAMA
from optimist.model.native.config import validate_fields
from optimist.utils import console, cpu

TOLERANCE = 0.15
DEPTH_TOLERANCE = 1.35  # as a factor, for `--size auto`
TOKENS_PER_PARAMETER = 20  # Hoffmann et al. (2022)
LARGEST_BATCH_TOKENS = 1 << 22
SHAPE = ("n_layer", "n_embd", "n_head")
_VOCABULARY_PADDING = 64
_FEWEST_TOKENS_BELOW = ((1e5, 512), (3e5, 1024), (math.inf, 2048))
_CONTEXT_BELOW = ((3e5, 64), (5e6, 128), (2e7, 256), (6e7, 512), (5e8, 1024), (math.inf, 2048))


def size_recipe(args: PretrainArgs, parameters: int | None = None, tokens: int | None = None) -> dict[str, Derived]:
    """The values that `args` leave unset, by default for `args.size` and 20 tokens per parameter."""
    parameters = parameters or parse_size(args.size or "")
    train = args.train
    given = validate_fields(args.model_config or {})
    derived = {f"model_config.{name}": each for name, each in _model(args, parameters).items() if name not in given}
    length = train.max_seq_length or given.get("block_size") or derived["model_config.block_size"].value
    if all(getattr(train, limit) is None for limit in LENGTH_LIMITS) and tokens is None:
        tokens = TOKENS_PER_PARAMETER * parameters
        derived["train.max_tokens"] = Derived(tokens, f"{TOKENS_PER_PARAMETER} for each parameter")
    tokens = tokens or train.max_tokens or (train.max_samples or 0) * length or TOKENS_PER_PARAMETER * parameters
    if train.global_batch_size is None:
        # From 2,048 tokens per step in a run of 1M to about nanochat's 0.5M in one of 2.5B.
        batch_tokens = min(LARGEST_BATCH_TOKENS, _power_of_two(2048 * (tokens / 1e6) ** (2 / 3)))
        reason = f"about {batch_tokens:,} tokens per step suit a run of {console.count(tokens)} tokens"
        derived["train.global_batch_size"] = Derived(max(1, round(batch_tokens / length)), reason)
    return derived


def size_precision(args: RunArgs, accelerator: str) -> dict[str, Derived]:
    """Arguments that have a shape come from a saved config, and keep the precision that their run had."""
    is_new = getattr(args, "size", None) and not set(SHAPE) <= set(args.model_config or ())
    if is_new and args.precision is None and accelerator == "cpu" and cpu.has_bf16():
        return {"precision": Derived("bf16-mixed", "this CPU has bf16 instructions")}
    return {}


def count_parameters(fields: dict[str, Any], is_tied: bool) -> int:
    """Of a Llama with these fields."""
    width, heads = fields["n_embd"], fields["n_head"]
    head_size = fields.get("head_size") or width // heads
    attention = 2 * width * head_size * (heads + (fields.get("n_query_groups") or heads))
    block = attention + 3 * width * fields["intermediate_size"] + 2 * width
    rows = fields.get("padded_vocab_size") or ceil_div(fields["vocab_size"], _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    return fields["n_layer"] * block + (1 if is_tied else 2) * rows * width + width


def nearest_size(args: PretrainArgs, parameters: float) -> int:
    """Of a shape that there is, with the tokenizer and the fields that `args` give.

    Unless those fix the width or the depth, it has about the usual depth: a narrower model is slower, and learns less.
    """
    if {"n_layer", "n_embd"} & set(args.model_config or ()):
        return _best_shape(args, parameters, _vocabulary(args, parameters).value)[0]
    usual = [
        count
        for vocab_size in {_vocabulary(args, factor * parameters).value for factor in (0.5, 1, 2)}
        for count, shape in _shapes(args, vocab_size)
        if _off_depth(shape) < math.log(DEPTH_TOLERANCE) and _vocabulary(args, count).value == vocab_size
    ]
    return min(usual, key=lambda count: abs(math.log(count / parameters)), default=round(parameters))


def _off_depth(shape: dict[str, int]) -> float:
    usual_depth = max(2, 0.075 * shape["n_embd"] ** 0.75)  # 11 layers at width 768, and 38 at 4,096
    return abs(math.log(shape["n_layer"] / usual_depth))


def _best_shape(args: PretrainArgs, parameters: float, vocab_size: int) -> tuple[int, dict[str, int]]:
    def badness(count: int, shape: dict[str, int]) -> float:
        off_size = abs(count / parameters - 1)
        return 100 + off_size if off_size > TOLERANCE else off_size + 0.3 * _off_depth(shape)

    shapes = list(_shapes(args, vocab_size))
    if not shapes:
        raise UsageError("size cannot apply: no width suits the heads in model_config.", "size")
    return min(shapes, key=lambda each: badness(*each))


def _model(args: PretrainArgs, parameters: int) -> dict[str, Derived]:
    vocabulary = _vocabulary(args, parameters)
    size = console.count(parameters)
    count, shape = _best_shape(args, parameters, vocabulary.value)
    if abs(count / parameters - 1) > TOLERANCE:
        has_shape = set(SHAPE) & set(args.model_config or ())
        limit = "model_config's shape" if has_shape else f"a vocabulary of {vocabulary.value:,}"
        raise UsageError(
            f"size is {args.size}, but with {limit} the nearest model has {console.count(count)} parameters.", "size"
        )
    context = next(context for below, context in _CONTEXT_BELOW if parameters < below)
    return {
        **{name: Derived(value, f"the shape has {console.count(count)} parameters") for name, value in shape.items()},
        "vocab_size": vocabulary,
        "block_size": Derived(args.train.max_seq_length or context, f"the usual context for {size} parameters"),
        **{name: Derived(value, "") for name, value in (LLAMA | {"label": "Llama"}).items()},
    }


def _vocabulary(args: PretrainArgs, parameters: float) -> Derived:
    stated = (args.model_config or {}).get("vocab_size")
    if stated:
        return Derived(stated, "as given")
    if args.tokenizer_dir:
        return Derived(_tokenizer_size(args.tokenizer_dir, *args.data.added_tokens()), "the tokenizer's")
    fewest = next(tokens for below, tokens in _FEWEST_TOKENS_BELOW if parameters < below)
    tokens = min(32768, max(fewest, _power_of_two(2048 * (parameters / 1e6) ** 0.6)))
    return Derived(tokens, f"for a new tokenizer: the usual vocabulary for {console.count(parameters)} parameters")


@functools.cache
def _tokenizer_size(name: str, *added_tokens: str) -> int:
    return Tokenizer.from_name(name).with_special_tokens(list(added_tokens)).vocab_size


def _shapes(args: PretrainArgs, vocab_size: int) -> Iterator[tuple[int, dict[str, int]]]:
    """The parameter count and the fields of each usual shape that has the user's fields."""
    given = validate_fields(args.model_config or {})
    widths = [*range(32, 128, 16), *range(128, 256, 32), *range(256, 1024, 128), *range(1024, 4096, 256)]
    widths += range(4096, 32769, 1024)
    if "n_embd" in given:
        widths = [given["n_embd"]]
    is_tied = bool(given.get("tie_embeddings") if args.train.tie_embeddings is None else args.train.tie_embeddings)
    for width in widths:
        if width < 256:
            head_size = math.gcd(width, 32)
        elif width < 2048:
            head_size = math.gcd(width, 64)
        else:
            head_size = math.gcd(width, 128)
        multiple = 16 if width < 256 else 128
        shape = dict(
            n_embd=width, n_head=width // head_size, intermediate_size=round(width * 8 / 3 / multiple) * multiple
        )
        heads = given.get("n_head", shape["n_head"])
        if width % heads or heads % (given.get("n_query_groups") or 1):
            continue
        depths = [given["n_layer"]] if "n_layer" in given else range(1, 4 + min(160, width // 24))
        for layers in depths:
            fields = {"n_layer": layers, **shape}
            yield count_parameters({"vocab_size": vocab_size, **fields, **given}, is_tied), fields


def _power_of_two(value: float) -> int:
    return 2 ** max(0, round(math.log2(value)))
