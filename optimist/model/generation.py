"""Continues a prompt."""

import torch
from litgpt.generate.base import sample
from torch import Tensor

from optimist.causal_lm import CausalLM


def continue_ids(
    model: CausalLM,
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
    """The ids that follow the prompt, up to the end of text. Past its context, the model sees the latest ones."""
    device, context, new = next(model.parameters()).device, model.max_seq_length, list[int]()

    def pick(logits: Tensor) -> Tensor:
        if not logits.isfinite().all():
            raise FloatingPointError("the model's logits are not finite: its training has diverged.")
        logits = logits.clone()
        logits[vocab_size:] = -torch.inf  # rows of the head that the tokenizer has no text for
        return sample(logits[None, None], temperature, top_k, top_p)

    was_training, gpus = model.training, [device] if device.type == "cuda" else []
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            if weight.is_mps:
                torch.mps.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(seed)
            while len(new) < max_new_tokens and eos_id not in new:
                seen = prompt + new
                seen = seen if len(seen) < context else seen[-max(1, context // 2) :]
                room = min(max_new_tokens - len(new), context + 1 - len(seen))
                new += model.generate_ids(torch.tensor(seen, device=device), room, pick, eos_id)
    finally:
        model.train(was_training)
    return new[: new.index(eos_id)] if eos_id in new else new
