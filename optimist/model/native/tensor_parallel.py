"""Splits attention, the MLP and the vocabulary over the ranks of a tensor-parallel group, as Megatron-LM does."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from args import UsageError
from optimist.model.native.config import Config


def split_problems(config: Config, ranks: int) -> list[str]:
    """The reasons, if any, why the model cannot be split over that many ranks."""
    if ranks == 1:
        return []
    names = ("n_head", "n_query_groups", "intermediate_size", "padded_vocab_size")
    sizes = {name: getattr(config, name) for name in names}
    found = [f"it does not divide {name} ({size:,})" for name, size in sizes.items() if size % ranks]
    unsupported = {"n_expert": "experts", "latent_attention": "latent attention"}
    return found + [f"it cannot split {what}" for name, what in unsupported.items() if getattr(config, name)]


def check_splits(config: Config, ranks: int) -> None:
    if problems := split_problems(config, ranks):
        raise UsageError(f"tensor_parallel {ranks} cannot work: {'; '.join(problems)}.", "tensor_parallel")


def split_model(model: Any, mesh: DeviceMesh) -> dict[str, Tensor]:
    """Shards the model in place. Returns the row permutation, from litgpt's order, of each reordered parameter."""
    config = model.config
    ranks = mesh.size()
    for block in model.transformer.h:
        plan: dict[str, ParallelStyle] = {"attn.qkv": ColwiseParallel(), "attn.proj": RowwiseParallel()}
        for name, _ in block.mlp.named_children():
            plan[f"mlp.{name}"] = RowwiseParallel() if name == "proj" else ColwiseParallel()
        parallelize_module(block, mesh, plan)
        if config.norm_qk:
            for norm in (block.attn.norm_q, block.attn.norm_k):
                _split_norm(norm, mesh, spans_heads=config.norm_qk_type == "olmo2")
        block.attn.tensor_rank = mesh.get_local_rank()
        local = block.attn.config = copy.copy(config)
        local.n_head, local.n_query_groups = config.n_head // ranks, config.n_query_groups // ranks
    vocabulary = {
        "transformer.wte": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, vocabulary)
    model.tie_weights()

    # litgpt's rows are [Q | K | V]. Reorder them so that each rank's equal chunk is its own [Q | K | V].
    sizes = config.qkv_rows()
    order = torch.cat([rows.view(ranks, -1) for rows in torch.arange(sum(sizes)).split(sizes)], dim=1).flatten()
    return {name: order for name, _ in model.named_parameters() if ".attn.qkv." in name}


def _split_norm(norm: nn.Module, mesh: DeviceMesh, spans_heads: bool) -> None:
    """Its input has this rank's heads in dimension 2. Weights that all heads share get the sum of their gradients."""

    def place_weights(name: str, module: nn.Module, mesh: DeviceMesh) -> None:
        for key, param in module.named_parameters(recurse=False):
            placed = distribute_tensor(param, mesh, [Shard(0) if spans_heads else Replicate()], src_data_rank=None)
            module.register_parameter(key, nn.Parameter(placed, param.requires_grad))

    def to_dtensor(module: nn.Module, inputs: Any, mesh: DeviceMesh) -> Any:
        return DTensor.from_local(inputs[0].contiguous(), mesh, [Shard(2)], run_check=False)

    def to_local(module: nn.Module, output: Any, mesh: DeviceMesh) -> Any:
        return output.redistribute(mesh, [Shard(2)]).to_local()

    distribute_module(norm, mesh, place_weights, to_dtensor, to_local)
