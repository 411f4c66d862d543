"""Tells a failed allocation from other errors, and says what to change."""

import torch

from args import FinetuneArgs, RunArgs


def is_out_of_memory(error: BaseException) -> bool:
    on_cpu = isinstance(error, RuntimeError) and ("DefaultCPUAllocator" in str(error) or "bad_alloc" in str(error))
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


def advice(args: RunArgs, ranks: int) -> str:
    train, is_finetuning = args.train, isinstance(args, FinetuneArgs)
    micro_batch_may_shrink = ranks > 1 if train.micro_batch_size == "auto" else train.micro_batch_size != 1
    ways = {
        "a smaller --train.micro_batch_size, which does not change the result": micro_batch_may_shrink,
        "--train.activation_checkpointing true": not train.activation_checkpointing,
        "--strategy fsdp": ranks > 1 and args.strategy != "fsdp" and args.can_shard(),
        "--lora.r 8": is_finetuning and not args.lora.r,  # type: ignore[attr-defined]
        "--quantize bnb.nf4": is_finetuning and args.lora.r and not args.quantize,  # type: ignore[attr-defined]
        "a shorter --train.max_seq_length": True,
        "more devices": args.can_shard(),
    }
    return f"out of memory. Try {'; or '.join(way for way, helps in ways.items() if helps)}."
