"""Unlike families through every stage of scripts/check_models.py, which compares each with transformers alone."""

import json

import check_models
import pytest
import tiny_models
import transformers

IS_PINNED = transformers.__version__.startswith("5.3.")
FAMILIES = {
    "gemma3_text": ("native", "packed"),  # two rotary tables, sliding windows
    "falcon": ("native" if IS_PINNED else "transformers", "packed"),  # interleaved queries, keys and values
    "cohere2": ("transformers", "packed"),  # a logit scale, a tied head
    "vaultgemma": ("transformers", "packed"),  # soft caps
    "gpt_oss": ("transformers", "packed"),  # fused experts, attention sinks
    "deepseek_v3": ("transformers", "packed"),  # latent attention, a stored router bias
    "granitemoe": ("transformers", "packed"),  # router logits that transformers does not report
    "llama4": ("transformers", "padded"),  # a text tower, chunked attention
    "bloom": ("transformers", "padded"),  # ALiBi
    "openai-gpt": ("transformers", "padded"),  # Conv1D layers, no KV cache
    "falcon_mamba": ("transformers", "padded"),  # no attention, a cache that is wrong for one token
    "lfm2": ("transformers", "padded"),  # convolutions between attention layers
}


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_trains_resumes_and_exports_as_transformers_computes(model_type, tmp_path):
    expected = check_models.Result(model_type, "right", *FAMILIES[model_type])
    assert check_models.check(model_type, tmp_path, show_errors=True) == expected
    published = json.loads(check_models.RESULTS.read_text())["types"]
    assert list(published) == tiny_models.MODEL_TYPES, "transformers has other types: run scripts/check_models.py"
    assert (published[model_type]["verdict"], published[model_type]["backend"]) == (expected.verdict, expected.backend)
