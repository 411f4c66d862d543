"""The option `kernel`: which one a run takes, and how its model and optimizer get it."""

import torch

from args import RunArgs, UsageError
from optim.muon import Orthogonalizing
from optimist.causal_lm import CausalLM
from optimist.kernels import low_precision
from optimist.model.native.onednn import use_onednn
from optimist.optimizers.wrapper import TrainOptimizer
from optimist.utils.cpu import has_bf16


def apply_to_model(model: CausalLM, args: RunArgs, kernel: str, is_compiled: bool, precision: str) -> None:
    if args.bf16_activations:
        if precision != "bf16-mixed":
            raise UsageError(f"bf16_activations needs precision bf16-mixed, and this run has {precision}.")
        low_precision.keep_activations_in_bf16(model)
    if args.fp8:
        has_fp8 = (
            args.accelerator != "cpu" and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
        )
        low_precision.compute_in_fp8(model, has_fp8)
    if kernel == "onednn" and not is_compiled:  # the compiler chooses its own
        use_onednn(model.blocks)


def apply_to_optimizer(optimizer: TrainOptimizer, kernel: str, compute_dtype: torch.dtype) -> None:
    for part in optimizer.parts:
        if isinstance(part, Orthogonalizing):
            part.allows_bf16 = compute_dtype != torch.float32
            if kernel == "onednn":
                part.cpu_products = "bf16" if compute_dtype == torch.bfloat16 and has_bf16() else "onednn"
