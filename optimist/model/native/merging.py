"""Adds a native adapter to its base, one tensor at a time."""

import torch
from torch import Tensor

from optimist.model.adapters import lora, quantization
from optimist.model.loading import vocabulary
from optimist.model.loading.state_dict import LazyStateDict, WeightSource
from optimist.model.native.config import Config
from optimist.model.native.gpt import VOCABULARY_TENSORS


def merged_weights(config: Config, adapter: lora.Adapter, source: WeightSource) -> LazyStateDict:
    frozen = vocabulary.extended(source, VOCABULARY_TENSORS, config.padded_vocab_size).weights
    factors = source.adapter
    assert frozen and factors
    args = adapter.lora

    def merged(name: str) -> Tensor:
        weight = frozen.read(name)
        layer = name.removesuffix(".weight")
        if adapter.quantize and quantization.applies_to(name, weight):
            weight = quantization.fake_quantize(weight, adapter.quantize)
        rows = f"{'transformer.wte' if layer == 'lm_head' and config.tie_embeddings else layer}.lora_rows"
        if rows in factors.shapes:
            return weight.float().index_copy(0, torch.tensor(sorted(adapter.tokens)), factors.read(rows).float())
        if f"{layer}.lora_A" not in factors.shapes:
            return weight
        up = lora.padded(factors.read(f"{layer}.lora_B"), lora.parts_of(layer, len(weight), config, args))
        return torch.addmm(
            weight.float(), up.float(), factors.read(f"{layer}.lora_A").float(), alpha=args.alpha / args.r
        )

    return LazyStateDict(factors.folder, frozen.shapes, merged, (source.weights or frozen, factors))
