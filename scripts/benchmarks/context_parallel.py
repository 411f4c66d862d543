"""The activations that a rank keeps for the backward pass of one long sample. Run it alone, and on two ranks:

python scripts/benchmarks/context_parallel.py
torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 scripts/benchmarks/context_parallel.py
"""

import os
import tempfile

import torch

import optimist
from optimist.utils import console

LENGTH = 4096


def main() -> None:
    saved: dict[int, int] = {}

    def record(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    class Report(optimist.Callback):
        def on_step_end(self, trainer: optimist.TrainerView, metrics: optimist.Metrics) -> None:
            weights = {param.untyped_storage().data_ptr() for param in trainer.model.parameters()}
            kept = sum(size for address, size in saved.items() if address not in weights)
            print(f"rank {trainer.fabric.global_rank}: {kept / 1e6:,.0f} MB, at a loss of {metrics['loss']:.6f}")

    overrides = {
        **{"size": "10M", "data.built_in": True, "strategy": "ddp", "precision": "32-true", "logger_name": "none"},
        "train": {"max_seq_length": LENGTH, "global_batch_size": 1, "max_steps": 1},
        "eval": {"final_validation": False, "max_new_tokens": 0},
        "context_parallel": int(os.environ.get("WORLD_SIZE", "1")),
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        console.muted(),
        torch.autograd.graph.saved_tensors_hooks(record, lambda x: x),
    ):
        optimist.pretrain(
            optimist.load_config("pretrain", overrides=overrides | {"out_dir": folder}), callbacks=[Report()]
        )


if __name__ == "__main__":
    main()
