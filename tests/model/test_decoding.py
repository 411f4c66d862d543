"""The decoder against transformers' sampling, and against passes without a cache."""

import itertools
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from helpers import SMALL, build_model
from model_helpers import build, loaded

import optimist as api
from optimist.model import cached_attention, decoding
from optimist.model.decoding import Decoder, Prompt, generate
from optimist.model.hf.kv_cache import TransformersCache
from optimist.model.native.catalog import named_fields
from optimist.model.native.config import make_config
from optimist.model.sampling import Sampling

GREEDY = Sampling((), temperature=0)


def likeliest(network, prompt, count, vocab_size):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(network(torch.tensor([ids]), use_cache=False).logits[0, -1, :vocab_size].argmax()))
    return ids[len(prompt) :]


def some_prompts(count, longest=30):
    """Of unequal lengths, and with unequal budgets. Every third starts as the one before it does."""
    rng, prompts = random.Random(0), []
    for row in range(count):
        start = prompts[-1].ids[: rng.randint(1, 12)] if row % 3 == 2 else []
        ids = start + rng.choices(range(3, 250), k=rng.randint(1, longest))
        prompts.append(Prompt(ids, rng.randint(1, 14), (7, row)))
    return prompts


@pytest.mark.parametrize(
    ("sampling", "steps"),
    [
        (
            Sampling((), 1.7, 12, 0.8, 1.5),
            lambda t: [
                t.RepetitionPenaltyLogitsProcessor(1.5),
                t.TemperatureLogitsWarper(1.7),
                t.TopKLogitsWarper(12),
                t.TopPLogitsWarper(0.8),
            ],
        ),
        (
            Sampling((3,), 1.0, None, min_p=0.05, min_new_tokens=9, no_repeat_ngram_size=2, suppress_tokens=[5]),
            lambda t: [
                t.NoRepeatNGramLogitsProcessor(2),
                t.MinNewTokensLengthLogitsProcessor(10, 9, [3]),
                t.SuppressTokensLogitsProcessor([5]),
                t.MinPLogitsWarper(0.05),
            ],
        ),
        (
            Sampling((), 1.0, None, bad_words_ids=[[1], [2, 4]]),
            lambda t: [t.NoBadWordsLogitsProcessor([[1], [2, 4]], None)],
        ),
    ],
)
def test_each_token_has_the_probability_that_transformers_gives_it(sampling, steps):
    torch.manual_seed(0)
    draws = ((torch.arange(2000) + 0.5) / 2000).tolist()
    for logits, seen in zip(2 * torch.randn(12, 1, 20), torch.randint(6, (12, 1, 14)), strict=True):
        expected = transformers.LogitsProcessorList(steps(transformers))(seen, logits.clone()).softmax(-1)[0]
        picked = sampling.pick(logits.repeat(2000, 1), seen.tolist() * 2000, [4] * 2000, draws)
        torch.testing.assert_close(picked.bincount(minlength=20) / 2000, expected, atol=1e-3, rtol=0)


BATCHED = [("llama", "native"), ("gpt2", "native"), ("gemma2", "native"), ("gpt_neox", "native")]
BATCHED += [(name, "transformers") for name in ("llama", "gemma2", "qwen3_moe", "gpt_oss", "deepseek_v3", "olmo3")]


@pytest.mark.parametrize(("model_type", "backend"), BATCHED)
@pytest.mark.parametrize("padding", [512, 0])
def test_a_batch_gives_the_tokens_and_log_probabilities_of_transformers(model_type, backend, padding, monkeypatch):
    monkeypatch.setattr(cached_attention, "PADDING_WORTH_A_CALL", padding)
    monkeypatch.setattr(decoding, "PREFILL_TOKENS", 70)
    decoder = Decoder(api.load(build(model_type), model_backend=backend).module(64), 259, batch_size=4)
    prompts, network = some_prompts(11), loaded("model")
    assert decoder.batch_size == 4
    for prompt, (found,) in zip(prompts, decoder.complete(prompts, GREEDY), strict=True):
        with torch.no_grad():
            logits = network(torch.tensor([prompt.ids + found.ids[:-1]])).logits[0, len(prompt.ids) - 1 :]
        assert found.ids == logits[:, :259].argmax(-1).tolist() and len(found.ids) == prompt.max_new_tokens
        expected = logits.log_softmax(-1)[range(len(logits)), found.ids]
        assert found.log_probs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("model_type", ["llama", "mamba"])
def test_a_sample_depends_on_its_seed_and_not_on_its_batch(model_type):
    model = api.load(build(model_type)).module(64)
    prompts, sampling = [replace(each, samples=3) for each in some_prompts(6)], Sampling(tuple(range(20)), 1.5, None)

    def ids(prompts, batch_size):
        found = Decoder(model, 259, batch_size).complete(prompts, sampling)
        return [[sample.ids for sample in samples] for samples in found]

    together = ids(prompts, 64)
    assert together == ids(prompts, 1) == ids(prompts[::-1], 4)[::-1]
    assert all(samples[0] != samples[1] for samples in together)
    assert ids([replace(prompts[0], seed=(8, 0))], 64) != together[:1]


def test_a_prompt_is_computed_once_and_a_finished_row_is_replaced_at_once():
    model, passes = api.load(build("llama")).module(128), []
    decoder = Decoder(model, 259, batch_size=4)
    model.transformer.wte.register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
    list(decoder.complete([Prompt(list(range(3, 43)), 5, samples=4)], GREEDY))
    assert passes == [40, 4, 4, 4, 4]

    passes.clear()
    prompts = [Prompt([50 + row], 21 if row == 0 else 5) for row in range(16)]
    list(decoder.complete(prompts, GREEDY))
    assert len(passes) < 30  # in four batches of four, it would take 21 + 3 x 5


def test_prompts_are_read_only_a_few_batches_ahead():
    decoder = Decoder(api.load(build("llama")).module(64), 259)
    numbers = itertools.count()
    found = decoder.complete((Prompt([5, 3 + number % 200], 3) for number in numbers), GREEDY)
    assert len(list(itertools.islice(found, 300))) == 300 and next(numbers) < 700


def test_a_reply_ends_with_the_context_and_a_longer_prompt_is_refused(optimist):
    build("llama", max_position_embeddings=32)
    ((found,),) = Decoder(api.load("model").module(32), 259).complete([Prompt([5] * 30, 9)], GREEDY)
    assert (found.end, found.ids) == ("context", likeliest(loaded("model"), [5] * 30, 3, 259))
    refusal = optimist("generate", "model", "--prompt", "x" * 33, status=2)
    assert "takes 33 tokens, and the model's context is 32" in refusal


def test_the_seed_decides_the_text_and_the_callers_state_is_kept():
    model = build_model(make_config(named_fields("gpt2") | SMALL), 24, 0).train()  # it has dropout
    state = torch.get_rng_state()
    first, again, other = (generate(model, [5], 40, Sampling(()), vocab_size=30, seed=seed) for seed in (1, 1, 2))
    assert first == again != other and len(first) > 20 and max(first + other) < 30
    assert model.training and torch.get_rng_state().equal(state)


@pytest.mark.parametrize("fault", [None, "wrong", "raises"])
def test_a_cache_that_fails_only_later_still_gives_the_right_text(fault, monkeypatch):
    build("llama")
    model = api.load("model", model_backend="transformers").module(32)
    monkeypatch.setattr(model, "generates_in_batches", lambda: False)
    next_logits, lengths = TransformersCache.next_logits, []

    def faulty(cache, ids, known):
        logits = next_logits(cache, ids, known)
        if len(ids) == 14 and fault == "raises":
            raise IndexError
        return -logits if len(ids) == 14 and fault == "wrong" else logits

    monkeypatch.setattr(TransformersCache, "next_logits", faulty)
    model.network.get_input_embeddings().register_forward_pre_hook(lambda _, ids: lengths.append(ids[0].size(1)))
    assert generate(model, [5, 6], 18, GREEDY, vocab_size=90) == likeliest(loaded("model"), [5, 6], 18, 90)
    assert fault or sum(lengths) < 80


@pytest.mark.parametrize(("model_type", "has_cache"), [("mamba", True), ("lfm2", True), ("openai-gpt", False)])
def test_families_with_another_kind_of_cache_or_none(model_type, has_cache):
    build(model_type)
    model = api.load("model").module(20)
    assert (model.kv_cache() is not None) == has_cache
    assert generate(model, [5, 6], 18, GREEDY, vocab_size=90) == likeliest(loaded("model"), [5, 6], 18, 90)


def test_generate_stops_at_any_token_of_the_models_generation_config():
    build("llama")
    tokenizer = api.load("model").tokenizer
    prompt = tokenizer.prefix + tokenizer.encode("the cat")
    new = likeliest(loaded("model"), prompt, 8, tokenizer.vocab_size)
    stop = next(token for token in new if token != new[0])
    Path("model/generation_config.json").write_text(f'{{"eos_token_id": [{tokenizer.eos_id}, {stop}]}}')
    text = api.load("model").generate("the cat", prompt_style="plain", temperature=0, max_new_tokens=8)
    assert text == tokenizer.decode(prompt + new[: new.index(stop)])


def test_generate_takes_a_list_and_the_models_own_settings():
    settings = dict(repetition_penalty=1.8, no_repeat_ngram_size=2, suppress_tokens=list(range(100, 320)))
    Path(build("llama"), "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": 2}))
    model, network, texts = api.load("model"), loaded("model"), ["the cat", "a", "some small green bird"]
    inputs = [torch.tensor([model.tokenizer.encode(text)]) for text in texts]
    expected = [model.tokenizer.decode(network.generate(ids, max_new_tokens=25)[0].tolist()) for ids in inputs]
    assert model.generate(texts, max_new_tokens=25) == expected
    samples = model.generate(texts, max_new_tokens=25, samples=2)
    assert len(samples) == 3 and all(first != second for first, second in samples)
