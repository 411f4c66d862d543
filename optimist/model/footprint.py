"""The sizes of a model that decide how much memory training it takes."""

from dataclasses import dataclass

from optimist.model.gpt import GPT
from optimist.model.loss import chunk_rows_for


@dataclass(frozen=True)
class Footprint:
    """All in elements. Activations are what one token leaves for the backward pass."""

    parameters: int
    trainable: int
    frozen_in_blocks: int
    block_parameters: int
    """Of the largest block."""
    head_parameters: int
    outer_parameters: int
    """Of all that is in no block."""
    blocks: int
    width: int
    whole_activations: int
    """Per block, those that every tensor-parallel rank holds whole."""
    split_activations: int
    """Per block, those that tensor parallelism splits."""
    attention_scores: int
    """Per block, where attention cannot use a kernel that keeps none."""
    loss_rows: int
    vocabulary: int


def footprint(model: GPT, device: str) -> Footprint:
    config = model.config
    per_block = [sum(param.numel() for param in block.parameters()) for block in model.transformer.h]
    parameters = sum(param.numel() for param in model.parameters())

    norms = 2 - config.shared_attention_norm + config.post_attention_norm + config.post_mlp_norm
    per_norm = 3 if config.norm_class_name == "RMSNorm" else 2  # its input and output, and litgpt's unscaled output
    whole = (norms * per_norm - config.parallel_residual + 2 * bool(config.dropout)) * config.n_embd
    queries, keys = config.n_head * config.head_size, config.n_query_groups * config.head_size
    attention = 3 * queries + (queries if keys < queries else queries + 2 * keys)
    per_unit = {"GptNeoxMLP": 2, "ReLUMLP": 1}.get(config.mlp_class_name, 4)
    units = (config.moe_intermediate_size or config.intermediate_size) * max(1, config.n_expert_per_token)
    keeps_scores = config.attention_logit_softcapping or (config.attention_dropout and device == "cpu")
    return Footprint(
        parameters=parameters,
        trainable=sum(param.numel() for param in model.parameters() if param.requires_grad),
        frozen_in_blocks=sum(param.numel() for param in model.transformer.h.parameters() if not param.requires_grad),
        block_parameters=max(per_block),
        head_parameters=model.head.weight.numel(),
        outer_parameters=parameters - sum(per_block),
        blocks=config.n_layer,
        width=config.n_embd,
        whole_activations=whole,
        split_activations=attention + per_unit * units,
        attention_scores=3 * config.n_head * model.max_seq_length if keeps_scores else 0,
        loss_rows=chunk_rows_for(config.padded_vocab_size, device),
        vocabulary=config.padded_vocab_size,
    )
