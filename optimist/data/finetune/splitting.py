"""Divides examples into the training, validation and test parts of `data.split`."""

import numpy as np

from args import ExampleArgs
from optimist.data import spreading
from optimist.data.finetune.cache import ExampleCache, SampleSet
from optimist.data.finetune.conversation import Conversation


def keys_of(conversation: Conversation) -> tuple[int, int]:
    """Hashes of its first request and of all its text. Case and spacing make no other example."""
    request = next((turn.content for turn in conversation.messages if turn.role == "user"), "")
    calls = [str(call.arguments) for turn in conversation.messages for call in turn.tool_calls]
    whole = " ".join([*conversation.texts(), *calls])
    texts = (" ".join(text.casefold().split()) for text in (request.strip() or whole, whole))
    prompt_key, whole_key = (spreading.key_of(text.encode(errors="replace")) for text in texts)
    return prompt_key, whole_key


def split_examples(cache: ExampleCache, data: ExampleArgs, samples_per_example: int) -> list[SampleSet]:
    """Dropped examples count, so that the parts are the same for every model and length."""
    weights = data.split_weights()
    ends, keys = cache.examples, _keys(cache.keys, weights)
    if not spreading.is_enough(len(ends), weights):  # a few long texts may still have many samples
        ends = np.arange(samples_per_example, len(cache.samples) + 1, samples_per_example)
        keys = cache.samples["hash"][::samples_per_example]
    if data.split_by == "position":
        parts = np.repeat(np.arange(3), spreading.part_sizes(len(ends), weights))
    else:
        parts = spreading.spread_parts(keys, weights)
    by_sample = np.repeat(parts, np.diff(ends, prepend=0))
    return [SampleSet(cache, by_sample == part) for part in range(3)]


def _keys(keys: np.ndarray, weights: tuple[float, ...]) -> np.ndarray:
    """Examples with one prompt stay together, unless that is as common as "Tell me a joke"."""
    _, groups, copies = np.unique(keys["prompt"], return_inverse=True, return_counts=True)
    is_common = copies[groups] > max(spreading.largest_group(len(keys), weights), min(len(keys) // 8, 16))
    return np.where(is_common, keys["whole"], keys["prompt"])
