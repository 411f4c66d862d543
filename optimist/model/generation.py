"""Continues a prompt."""

from typing import Any

import torch
from litgpt.generate.base import generate


def continue_ids(
    model: Any,
    prompt: list[int],
    max_new_tokens: int,
    *,
    eos_id: int,
    vocab_size: int,
    temperature: float = 0.8,
    top_k: int | None = 50,
    top_p: float = 1.0,
    seed: int = 42,
) -> list[int]:
    """The ids that follow the prompt, up to the end of text. Past the model's context, a `GPT` sees the latest ones."""
    weight = model.transformer.wte.weight
    context, new = model.max_seq_length, list[int]()

    def forbid_padding(_: object, __: object, logits: torch.Tensor) -> None:
        if not logits.isfinite().all():
            raise FloatingPointError("the model's logits are not finite: its training has diverged.")
        logits[..., vocab_size:] = -torch.inf  # rows of the head that the tokenizer has no text for

    was_training, gpus = model.training, [weight.device] if weight.is_cuda else []
    model.eval()
    try:
        with model.register_forward_hook(forbid_padding), torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            if weight.is_mps:
                torch.mps.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(seed)
            while len(new) < max_new_tokens and eos_id not in new:
                seen = prompt + new
                seen = seen if len(seen) < context else seen[-max(1, context // 2) :]
                room = min(max_new_tokens - len(new), context + 1 - len(seen))
                model.set_kv_cache(batch_size=1, device=weight.device, dtype=weight.dtype)
                ids = torch.tensor(seen, device=weight.device)
                options = dict(temperature=temperature, top_k=top_k, top_p=top_p, eos_id=eos_id, include_prompt=False)
                new += generate(model, ids, len(seen) + room, **options).tolist()
    finally:
        model.clear_kv_cache()
        model.train(was_training)
    return new[: new.index(eos_id)] if eos_id in new else new
