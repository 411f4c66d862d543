"""`--size`: a model's shape, batch size and run length from its number of parameters."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from args import LENGTH_LIMITS, PretrainArgs, RunArgs, UsageError, ceil_div, parse_size
from optimist.config.defaults import Derived
from optimist.data.tokenizer import Tokenizer
from optimist.model.native.catalog import LLAMA, expert_defaults
from optimist.model.native.config import validate_fields
from optimist.planning.defaults import LARGE_MODEL
from optimist.utils import console, cpu

TOLERANCE = 0.15
MLP_RATIO, MLP_RATIOS = 8 / 3, (2, 4)  # the usual one to the width, and its bounds
MOST_LAYERS = 200
QUERIES_PER_GROUP = 4
SPLIT_MODEL, SPLIT_RANKS = 1e9, 8  # from that size, tensor parallelism can span a node
TOKENS_PER_PARAMETER = 20  # Hoffmann et al. (2022)
LARGEST_BATCH_TOKENS = 1 << 22
SHAPE = ("n_layer", "n_embd", "n_head")
_VOCABULARY_PADDING = 64
_FEWEST_TOKENS_BELOW = ((1e5, 512), (3e5, 1024), (math.inf, 2048))
_CONTEXT_BELOW = ((3e5, 64), (5e6, 128), (2e7, 256), (6e7, 512), (1e8, 1024), (1e9, 2048), (math.inf, 4096))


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


def count_parameters(fields: dict[str, Any], is_tied: bool, only_active: bool = False) -> int:
    """Of a Llama with these fields. The active ones are those that one token uses."""
    width, heads, layers = fields["n_embd"], fields["n_head"], fields["n_layer"]
    head_size = fields.get("head_size") or width // heads
    block = 2 * width * head_size * (heads + (fields.get("n_query_groups") or heads)) + 2 * width
    block += 2 * head_size if fields.get("norm_qk") else 0
    mlp = mixture = 3 * width * fields["intermediate_size"]
    if fields.get("n_expert"):
        experts = fields["n_expert_per_token" if only_active else "n_expert"] + (fields.get("n_shared_expert") or 0)
        hidden = fields.get("moe_intermediate_size") or fields["intermediate_size"]
        mixture = width * (3 * hidden * experts + fields["n_expert"])
    dense = min(layers, fields.get("first_k_dense_replace") or 0)
    rows = fields.get("padded_vocab_size") or ceil_div(fields["vocab_size"], _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    return layers * block + dense * mlp + (layers - dense) * mixture + (1 if is_tied else 2) * rows * width + width


def nearest_size(args: PretrainArgs, parameters: float) -> int:
    """Of a shape that there is, with the tokenizer and the fields that `args` give."""
    return _best_shape(args, parameters, _vocabulary(args, parameters).value).count


def usual_depth(parameters: float) -> int:
    """12 layers at 124M, as GPT-2 has, 22 at 1B and 37 at 7B."""
    return max(2, round(12 * (parameters / 124e6) ** 0.28))


class _Shape(NamedTuple):
    fields: dict[str, Any]
    count: int  # type: ignore[assignment]
    active: int


def _best_shape(args: PretrainArgs, parameters: float, vocab_size: int) -> _Shape:
    """The depth follows from the size alone, and so grows with it. The width and the MLP's width make up the rest."""
    given = _given_fields(args)
    experts, chosen = given.get("n_expert") or 1, given.get("n_expert_per_token") or 1
    depth = usual_depth(parameters * 3 / (1 + 2 * experts / chosen))  # by about the active ones

    def badness(shape: _Shape) -> tuple[float, ...]:
        fields = shape.fields | given
        off_size = abs(shape.count / parameters - 1)
        off_ratio = abs(math.log(chosen * fields["intermediate_size"] / fields["n_embd"] / MLP_RATIO))
        return max(off_size, TOLERANCE), abs(fields["n_layer"] - depth), off_size + 0.1 * off_ratio

    nearby = range(max(1, depth // 4), 2 * depth + 2)
    depths = [given["n_layer"]] if "n_layer" in given else range(1, MOST_LAYERS) if "n_embd" in given else nearby
    shapes = list(_shapes(args, parameters, vocab_size, depths))
    if not shapes:
        raise UsageError("size cannot apply: no width suits the heads in model_config.", "size")
    return min(shapes, key=badness)


def _model(args: PretrainArgs, parameters: int) -> dict[str, Derived]:
    vocabulary = _vocabulary(args, parameters)
    size = console.count(parameters)
    shape, count, active = _best_shape(args, parameters, vocabulary.value)
    if abs(count / parameters - 1) > TOLERANCE:
        has_shape = {*SHAPE, "intermediate_size"} & set(args.model_config or ())
        limit = "model_config's shape" if has_shape else f"a vocabulary of {vocabulary.value:,}"
        raise UsageError(
            f"size is {args.size}, but with {limit} the nearest model has {console.count(count)} parameters.", "size"
        )
    context = next(context for below, context in _CONTEXT_BELOW if parameters < below)
    counted = f"the shape has {console.count(count)} parameters"
    counted += f", of which {console.count(active)} are active" if active < count else ""
    reasons = {
        "n_query_groups": "grouped-query attention, from 100M",
        "norm_qk": "it bounds the attention logits, from 100M",
    }
    fixed = LLAMA | {"label": "Llama"} | expert_defaults(args.model_config or {})
    return {
        **{name: Derived(value, reasons.get(name, counted)) for name, value in shape.items()},
        "vocab_size": vocabulary,
        "block_size": Derived(args.train.max_seq_length or context, f"the usual context for {size} parameters"),
        **{name: Derived(value, "") for name, value in fixed.items()},
    }


def _given_fields(args: PretrainArgs) -> dict[str, Any]:
    given = validate_fields(args.model_config or {})
    return expert_defaults(given) | given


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


def _shapes(args: PretrainArgs, parameters: float, vocab_size: int, depths: Sequence[int]) -> Iterator[_Shape]:
    """For each depth and usual width, the shape with the user's fields whose MLP brings it nearest to the size."""
    given = _given_fields(args)
    widths = [*range(32, 128, 16), *range(128, 256, 32), *range(256, 384, 64), *range(384, 1024, 128)]
    widths += [*range(1024, 4096, 256), *range(4096, 32769, 1024)]
    is_tied = bool(given.get("tie_embeddings") if args.train.tie_embeddings is None else args.train.tie_embeddings)
    chosen = given.get("n_expert_per_token") or 1
    for width in [given["n_embd"]] if "n_embd" in given else widths:
        attention = _attention(width, parameters, given)
        if attention is None:
            continue
        multiple = 16 if width < 256 * chosen else 128
        fewest, most = (max(1, round(ratio * width / chosen / multiple)) for ratio in MLP_RATIOS)
        for layers in depths:
            shape = {"n_layer": layers, "n_embd": width, **attention}
            fields = {"vocab_size": vocab_size, **shape, **given}
            low, high = (
                count_parameters({"intermediate_size": each} | fields, is_tied) for each in (multiple, 2 * multiple)
            )
            fitted = 1 + (parameters - low) / (high - low) if high > low else MLP_RATIO * width / multiple
            shape["intermediate_size"] = multiple * min(most, max(fewest, round(fitted)))
            yield _Shape(shape, *(count_parameters(shape | fields, is_tied, only) for only in (False, True)))


def _attention(width: int, parameters: float, given: dict[str, Any]) -> dict[str, Any] | None:
    """None for a width that does not suit the heads."""
    head_sizes = [math.gcd(width, size) for size in ((32,) if width < 256 else (64,) if width < 2048 else (128, 64))]
    choices = [width // size for size in head_sizes]
    if parameters >= SPLIT_MODEL and not given.keys() & {"n_embd", "n_head"}:
        choices = [heads for heads in choices if heads % SPLIT_RANKS == 0]
    heads = given.get("n_head") or next(iter(choices), 0)
    if not heads or width % heads or heads % (given.get("n_query_groups") or 1):
        return None
    if parameters < LARGE_MODEL:
        return {"n_head": heads}
    divisors = [groups for groups in range(1, heads + 1) if heads % groups == 0]
    groups = min(divisors, key=lambda groups: (groups % 2, abs(math.log(QUERIES_PER_GROUP * groups / heads))))
    is_split = parameters >= SPLIT_MODEL and heads % SPLIT_RANKS == 0
    return {"n_head": heads, "n_query_groups": SPLIT_RANKS if is_split else groups, "norm_qk": True}


def _power_of_two(value: float) -> int:
    return 2 ** max(0, round(math.log2(value)))
