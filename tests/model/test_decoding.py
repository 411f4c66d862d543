"""The decoder against transformers' sampling, and against passes without a cache."""

from pathlib import Path

import pytest
import torch
import transformers
from helpers import SMALL, build_model
from model_helpers import build, loaded

import optimist as api
from optimist.model.decoding import Sampling, generate
from optimist.model.hf.kv_cache import TransformersCache
from optimist.model.native.catalog import named_fields
from optimist.model.native.config import make_config

GREEDY = Sampling((), temperature=0)


def likeliest(network, prompt, count, vocab_size, context):
    """Once the context overflows, only its second half is kept."""
    window, new = list(prompt), []
    for _ in range(count):
        window = window if len(window) <= context else window[-(context // 2) :]
        new.append(int(network(torch.tensor([window]), use_cache=False).logits[0, -1, :vocab_size].argmax()))
        window.append(new[-1])
    return new


def test_each_row_is_sampled_as_transformers_would():
    torch.manual_seed(0)
    logits, seen = 3 * torch.randn(64, 40), torch.randint(40, (64, 9))
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(1.5),
        transformers.TemperatureLogitsWarper(1.7),
        transformers.TopKLogitsWarper(12),
        transformers.TopPLogitsWarper(0.8),
    ]
    probabilities = transformers.LogitsProcessorList(steps)(seen, logits).softmax(-1)
    expected = torch.multinomial(probabilities, 1, generator=torch.Generator().manual_seed(1))
    found = Sampling((), 1.7, 12, 0.8, 1.5).pick(logits, seen, torch.Generator().manual_seed(1))
    assert found.equal(expected[:, 0])


def test_the_seed_decides_the_text_and_the_callers_state_is_kept():
    model = build_model(make_config(named_fields("gpt2") | SMALL), 24, 0).train()  # it has dropout
    state = torch.get_rng_state()
    first, again, other = (generate(model, [5], 40, Sampling(()), vocab_size=30, seed=seed) for seed in (1, 1, 2))
    assert first == again != other and len(first) == 40 and max(first + other) < 30
    assert model.training and torch.get_rng_state().equal(state)


@pytest.mark.parametrize("fault", [None, "wrong", "raises"])
def test_a_cache_that_fails_only_later_still_gives_the_right_text(fault, monkeypatch):
    build("llama")
    model = api.load("model", model_backend="transformers").module(16)
    next_logits, lengths = TransformersCache.next_logits, []

    def faulty(cache, ids, known):
        logits = next_logits(cache, ids, known)
        if len(ids) == 14 and fault == "raises":
            raise IndexError
        return -logits if len(ids) == 14 and fault == "wrong" else logits

    monkeypatch.setattr(TransformersCache, "next_logits", faulty)
    model.network.get_input_embeddings().register_forward_pre_hook(lambda _, ids: lengths.append(ids[0].size(1)))
    # Only the first of the two windows reaches 14 tokens.
    assert generate(model, [5, 6], 18, GREEDY, vocab_size=90) == likeliest(loaded("model"), [5, 6], 18, 90, 16)
    assert fault or sum(lengths) < 80


@pytest.mark.parametrize(("model_type", "has_cache"), [("mamba", True), ("lfm2", True), ("openai-gpt", False)])
def test_families_with_another_kind_of_cache_or_none(model_type, has_cache):
    build(model_type)
    model = api.load("model").module(16)
    assert (model.kv_cache() is not None) == has_cache
    assert generate(model, [5, 6], 18, GREEDY, vocab_size=90) == likeliest(loaded("model"), [5, 6], 18, 90, 16)


def test_generate_stops_at_any_token_of_the_models_generation_config():
    build("llama")
    tokenizer = api.load("model").tokenizer
    prompt = tokenizer.prefix + tokenizer.encode("the cat")
    new = likeliest(loaded("model"), prompt, 8, tokenizer.vocab_size, 64)
    stop = next(token for token in new if token != new[0])
    Path("model/generation_config.json").write_text(f'{{"eos_token_id": [{tokenizer.eos_id}, {stop}]}}')
    text = api.load("model").generate("the cat", prompt_style="plain", temperature=0, max_new_tokens=8)
    assert text == tokenizer.decode(prompt + new[: new.index(stop)])
