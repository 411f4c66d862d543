"""The options `bf16_activations` and `fp8`."""

import torch
from torch import Tensor, nn

from args import UsageError
from optimist.causal_lm import CausalLM

FP8_MULTIPLE = 16  # of both sides of a matrix


def keep_activations_in_bf16(model: CausalLM) -> None:
    """Under autocast the embedding's output is fp32, and so is every sum with it. Casting it once changes them all."""
    if not len(model.blocks):
        raise UsageError("bf16_activations cannot apply: the model has no blocks in a ModuleList.")
    model.blocks[0].register_forward_pre_hook(_cast_first_input)


def _cast_first_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    is_mixed = torch.is_autocast_enabled(inputs[0].device.type)  # generating a sample is not
    return (inputs[0].bfloat16(), *inputs[1:]) if is_mixed else inputs


def compute_in_fp8(model: CausalLM, has_fp8: bool) -> None:
    """With per-tensor scales. Hardware without fp8 emulates it, which gives its rounding but no speed."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError as error:
        raise UsageError("fp8 needs torchao: pip install torchao", "fp8") from error

    def suits(module: nn.Module, name: str = "") -> bool:
        return type(module) is nn.Linear and not any(side % FP8_MULTIPLE for side in module.weight.shape)

    if not any(suits(module) for block in model.blocks for module in block.modules()):
        raise UsageError(f"fp8 cannot apply: no linear layer has sides that are multiples of {FP8_MULTIPLE}.", "fp8")
    config = Float8LinearConfig(emulate=not has_fp8, pad_inner_dim=True)
    for block in model.blocks:
        convert_to_float8_training(block, module_filter_fn=suits, config=config)
