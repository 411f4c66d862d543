"""Estimates a run's memory per device, and from that chooses a strategy and a micro-batch. See docs/distributed.md."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from args import OptimArgs, RunArgs, UsageError, ceil_div
from optim import plugins
from optim.catalog import find_optimizer
from optim.hints import find_hint
from optim.kernel import HINT_SLOTS
from optim.soap import blocks_of
from optimist.causal_lm import Footprint
from optimist.distributed.stages import divide_blocks, passes_in_flight, scheduled_micro_batches
from optimist.distributed.topology import Topology
from optimist.kernels.loss import chunk_rows_for

USABLE_SHARE = 0.85  # of a device's memory: the rest goes to the runtime and to fragmentation
QUANTIZED_BYTES = 0.5625  # four bits, and an fp32 scale for each 64
CPU_MICRO_BATCH_TOKENS = 2048  # beyond this a CPU gains no speed
MICRO_BATCHES_PER_STAGE = 8  # with fewer, a pipeline idles for over a tenth of its time


class Load(NamedTuple):
    """What one rank of a pipeline has, before tensor parallelism and sharding."""

    parameters: int
    blocks: int
    blocks_in_flight: float
    """How many blocks' activations it holds at most, for one micro-batch each."""
    has_head: bool
    received: int = 0
    """The buffers for other stages' activations and gradients. torch keeps one for each micro-batch."""


@dataclass(frozen=True)
class Sharding:
    """How the data-parallel ranks hold the model."""

    strategy: str
    shard_size: int
    """The ranks that share one copy of the weights, gradients and optimizer state."""
    reason: str = ""


@dataclass(frozen=True)
class MemoryModel:
    args: RunArgs
    model: Footprint
    topology: Topology
    precision: str
    length: int
    device_bytes: float

    def parts(self, shard_size: int, micro_batch_size: int) -> dict[str, float]:
        """Bytes of tensors on one device at the peak of a step. In a pipeline, on the device that needs the most."""
        loads = self.loads(micro_batch_size)
        return max((self._parts(load, shard_size, micro_batch_size) for load in loads), key=lambda p: sum(p.values()))

    def loads(self, micro_batch_size: int) -> list[Load]:
        """For each rank of a pipeline, or for the whole model."""
        model = self.model
        ranks = self.topology.pipeline_parallel
        schedule = self.args.pipeline_schedule
        if ranks == 1:
            return [Load(model.parameters, model.blocks, model.blocks, has_head=True)]
        count = scheduled_micro_batches(ceil_div(self._samples_per_rank(), micro_batch_size), ranks, schedule)
        stages = divide_blocks(model, ranks, schedule)
        table = model.vocab_size * model.width
        loads = []
        for rank in range(ranks):
            own = stages[rank::ranks]
            has_head = rank == ranks - 1
            blocks = sum(map(len, own))
            parameters = blocks * model.largest_block + (table if has_head or rank == 0 else 0)
            in_flight = passes_in_flight(rank, ranks, count, schedule) * blocks / len(own)
            received = count * (2 * len(own) - (1 if has_head or rank == 0 else 0))
            loads.append(Load(parameters, blocks, in_flight, has_head, received))
        return loads

    def _parts(self, load: Load, shard_size: int, micro_batch_size: int) -> dict[str, float]:
        args = self.args
        model = self.model
        split = self.topology.tensor_parallel
        weight_bytes = 2 if self.precision == "bf16-true" else 4
        compute_bytes = 4 if self.precision == "32-true" else 2
        held = load.parameters / split / shard_size
        trained = held * (model.trainable / max(1, model.parameters))
        is_sharded = shard_size * split * args.pipeline_parallel > 1

        slices = self.topology.context_parallel
        tokens = micro_batch_size * ceil_div(self.length, slices) * args.objective.sequences_per_sample()
        # FSDP gathers weights in 16 bits, so the residual stream is in 16 too. Under autocast alone it stays fp32.
        stream_bytes = compute_bytes if is_sharded else weight_bytes
        block: float = stream_bytes * model.replicated_activations
        block += compute_bytes * (model.split_activations + model.attention_scores) / split
        if args.train.activation_checkpointing:
            activations = load.blocks_in_flight * stream_bytes * model.width + block
        else:
            activations = load.blocks_in_flight * block
        activations += 3 * stream_bytes * model.width  # the last norm, and the gradient that the loss leaves there
        if slices > 1:  # all the tokens' last hidden states, and their gradients
            activations += 2 * slices * stream_bytes * model.width

        tiled = self.topology.accelerator == "cpu" and compute_bytes == 4 and split == 1
        logits = min(tokens, chunk_rows_for(model.vocab_size, self.topology.accelerator)) * model.vocab_size / split
        loss = logits * (4 if tiled else 12) + 4 * model.width * model.vocab_size / split
        copies = (2 if args.optim.hint_method == "cheating" else 0) + (6 if args.log.diagnostics_interval else 0)
        if args.pipeline_parallel > 1:  # the stage's weights and gradients stay gathered
            buffers = (compute_bytes + weight_bytes) * load.parameters / split - trained * weight_bytes
            buffers += load.received * tokens * model.width * stream_bytes
        elif is_sharded:  # what is outside the blocks, the current block and the next, and their gradients
            buffers = (compute_bytes + weight_bytes) * (model.outside_blocks + 2 * model.largest_block) / split
        else:
            ddp_bucket_bytes = weight_bytes if self.topology.ranks > 1 else 0
            autocast_copy_bytes = 2 if self.precision.endswith("mixed") else 0
            buffers = trained * (ddp_bucket_bytes + autocast_copy_bytes)
        if find_optimizer(args.optim.name).orthogonalizes:  # the matrices' updates, until they are orthogonalized
            buffers += 4 * min(trained, load.blocks * model.largest_block / split / shard_size)
        frozen = 0 if is_sharded else model.frozen_in_blocks
        frozen_bytes = QUANTIZED_BYTES if getattr(args, "quantize", None) else compute_bytes
        state = trained * (_state_bytes(args.optim) + copies * weight_bytes) + self._preconditioner_bytes(load.blocks)
        return {
            "weights": (held - frozen) * weight_bytes + frozen * frozen_bytes,
            "gradients": trained * weight_bytes,
            "optimizer": state,
            "activations": tokens * activations,
            "loss": loss if load.has_head else 0,
            "buffers": buffers,
        }

    def total(self, shard_size: int, micro_batch_size: int) -> float:
        return sum(self.parts(shard_size, micro_batch_size).values())

    def fits(self, shard_size: int, micro_batch_size: int) -> bool:
        return self.total(shard_size, micro_batch_size) <= USABLE_SHARE * self.device_bytes

    def select_sharding(self, may_shard: bool = True) -> Sharding:
        args = self.args
        ranks = self.topology.dims.copies
        per_node = max(1, self.topology.devices // self.topology.tensor_parallel)
        if args.strategy == "hsdp" and ranks % (args.shard_size or per_node):
            raise UsageError(f"shard_size must divide the {ranks} data- and context-parallel ranks.", "shard_size")
        if args.strategy != "auto":
            return Sharding(args.strategy, {"hsdp": args.shard_size or per_node, "fsdp": ranks}.get(args.strategy, 1))
        if ranks == 1 or not (may_shard and args.can_shard()):
            return Sharding("ddp", 1)

        micro = (
            1 if args.train.micro_batch_size == "auto" else min(args.train.micro_batch_size, self._samples_per_rank())
        )
        gigabytes = self.total(1, micro) / 1e9
        needs = f"unsharded it needs about {gigabytes:,.2f} GB of a device's {self.device_bytes / 1e9:,.0f}"
        if self.fits(1, micro):
            return Sharding("ddp", 1, needs)
        if 1 < per_node < ranks and ranks % per_node == 0 and self.fits(per_node, micro):
            return Sharding("hsdp", per_node, f"{needs}, and it fits when sharded within a node")
        return Sharding("fsdp", ranks, needs)

    def largest_micro_batch(self, shard_size: int) -> int:
        """The largest that is estimated to fit and gains speed, evened out over a rank's samples."""
        share = size = self._samples_per_rank()
        if self.topology.accelerator == "cpu":
            size = min(share, max(1, CPU_MICRO_BATCH_TOKENS // self.length))
        stages = self.topology.pipeline_parallel
        if stages > 1:
            size = min(size, max(1, share // (MICRO_BATCHES_PER_STAGE * stages)))
        while size > 1 and not self.fits(shard_size, size):
            size -= 1
        return ceil_div(share, ceil_div(share, size))

    def _preconditioner_bytes(self, blocks: int) -> float:
        """A Gram matrix and a basis for each of a block's five or so matrices. No strategy shards them."""
        if not find_optimizer(self.args.optim.name).preconditions or self.model.frozen_in_blocks:
            return 0
        return 4 * 2 * (5 * blocks + 1) * self.model.width * blocks_of(max(1, self.model.width))[1]

    def _samples_per_rank(self) -> int:
        return self.args.train.batch_size(self.topology.data_ranks)


def _state_bytes(args: OptimArgs) -> float:
    """Per parameter. A class that the user names is not imported for this, and counts as Adam.

    With groups, it is that of the one with the most state.
    """
    if args.groups:
        return max(map(_state_bytes, [dataclasses.replace(args, groups=None), *map(args.of_group, args.groups)]))
    entry = find_optimizer(args.name)
    tensors = entry.state_tensors
    if tensors is None:
        method = "none" if args.hint_method is None else str(args.hint_method)
        inputs = ("last_hint",) if plugins.names_a_file(method) else find_hint(method).inputs
        for_the_hint = {HINT_SLOTS[name] for name in inputs if name in HINT_SLOTS}
        tensors = len(for_the_hint.union(plugins.load(entry.class_path).slots))
    return tensors * (1.02 if args.state_bits == 8 or entry.quantized else 4)
