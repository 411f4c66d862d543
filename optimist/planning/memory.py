"""Estimates a run's memory per device, and by it chooses a strategy and a micro-batch. See docs/scaling.md."""

from dataclasses import dataclass

from args import RunArgs, UsageError, ceil_div
from optim import O2NC, plugins
from optim.catalog import OPTIMIZERS
from optim.hints import find_hint
from optim.kernel import HINT_SLOTS
from optimist.distributed.topology import Topology
from optimist.model.native.gpt import Footprint

USABLE_SHARE = 0.85  # of a device's memory: the rest goes to the runtime and to fragmentation
QUANTIZED_BYTES = 0.5625  # four bits, and an fp32 scale for each 64
CPU_MICRO_BATCH_TOKENS = 2048  # beyond this a CPU gains no speed


@dataclass(frozen=True)
class Arrangement:
    """How the data-parallel ranks hold the model."""

    strategy: str
    shard_size: int
    """The ranks that share one copy of the weights, gradients and optimizer state."""
    reason: str = ""


@dataclass(frozen=True)
class MemoryModel:
    args: RunArgs
    model: Footprint
    layout: Topology
    precision: str
    length: int
    device_bytes: float

    def parts(self, shard_size: int, micro_batch_size: int) -> dict[str, float]:
        """Bytes of tensors on one device at the peak of a step."""
        args, model, split = self.args, self.model, self.layout.tensor_parallel
        weight_bytes = 2 if self.precision == "bf16-true" else 4
        compute_bytes = 4 if self.precision == "32-true" else 2
        held = model.parameters / split / shard_size
        trained = model.trainable / split / shard_size
        is_sharded = shard_size * split > 1

        tokens = micro_batch_size * self.length
        # FSDP gathers weights in 16 bits, so the residual stream is in 16 too. Under autocast alone it stays fp32.
        stream_bytes = compute_bytes if is_sharded else weight_bytes
        block: float = stream_bytes * model.whole_activations
        block += compute_bytes * (model.split_activations + model.attention_scores) / split
        if args.train.activation_checkpointing:
            activations = model.blocks * stream_bytes * model.width + block
        else:
            activations = model.blocks * block
        activations += 3 * stream_bytes * model.width  # the last norm, and the gradient that the loss leaves there

        tiled = self.layout.accelerator == "cpu" and compute_bytes == 4 and split == 1
        logits = min(tokens, model.loss_rows) * model.vocabulary / split
        copies = 2 * (args.optim.hint_method == "cheating") + 6 * bool(args.log.diagnostics_interval)
        if is_sharded:  # what is outside the blocks, the block at work and the next, and their gradients
            buffers = (compute_bytes + weight_bytes) * (model.outer_parameters + 2 * model.block_parameters) / split
        else:  # DDP's buckets, and autocast's copies
            buffers = trained * (weight_bytes * (self.layout.ranks > 1) + 2 * self.precision.endswith("mixed"))
        if args.optim.name in ("omuon", "muon"):  # the matrices' updates, until they are orthogonalised
            buffers += 4 * min(trained, model.blocks * model.block_parameters / split / shard_size)
        frozen = 0 if is_sharded else model.frozen_in_blocks
        frozen_bytes = QUANTIZED_BYTES if getattr(args, "quantize", None) else compute_bytes
        return {
            "weights": (held - frozen) * weight_bytes + frozen * frozen_bytes,
            "gradients": trained * weight_bytes,
            "optimizer": trained * (_state_bytes(args) + copies * weight_bytes),
            "activations": tokens * activations,
            "loss": logits * (4 if tiled else 12) + 4 * model.head_parameters / split,
            "buffers": buffers,
        }

    def total(self, shard_size: int, micro_batch_size: int) -> float:
        return sum(self.parts(shard_size, micro_batch_size).values())

    def fits(self, shard_size: int, micro_batch_size: int) -> bool:
        return self.total(shard_size, micro_batch_size) <= USABLE_SHARE * self.device_bytes

    def arrangement(self) -> Arrangement:
        args, ranks = self.args, self.layout.data_ranks
        in_a_node = max(1, self.layout.devices // self.layout.tensor_parallel)
        if args.strategy == "hsdp" and ranks % (args.shard_size or in_a_node):
            raise UsageError(f"shard_size must divide the {ranks} data-parallel ranks.", "shard_size")
        sizes = {"ddp": 1, "hsdp": args.shard_size or in_a_node, "fsdp": ranks, "federated": 1}
        if args.strategy != "auto":
            return Arrangement(args.strategy, sizes[args.strategy])
        if ranks == 1 or not args.can_shard():
            return Arrangement("ddp", 1)

        micro = 1 if args.train.micro_batch_size == "auto" else min(args.train.micro_batch_size, self._rank_share())
        gigabytes = self.total(1, micro) / 1e9
        needs = f"unsharded it needs about {gigabytes:,.2f} GB of a device's {self.device_bytes / 1e9:,.0f}"
        if self.fits(1, micro):
            return Arrangement("ddp", 1, needs)
        if 1 < in_a_node < ranks and ranks % in_a_node == 0 and self.fits(in_a_node, micro):
            return Arrangement("hsdp", in_a_node, f"{needs}, and it fits when sharded within a node")
        return Arrangement("fsdp", ranks, needs)

    def largest_micro_batch(self, shard_size: int) -> int:
        """The largest that fits by estimate and is of use, evened out over a rank's share."""
        share = size = self._rank_share()
        if self.layout.accelerator == "cpu":
            size = min(share, max(1, CPU_MICRO_BATCH_TOKENS // self.length))
        while size > 1 and not self.fits(shard_size, size):
            size -= 1
        return ceil_div(share, ceil_div(share, size))

    def _rank_share(self) -> int:
        return self.args.train.batch_size(self.layout.data_ranks)


def _state_bytes(args: RunArgs) -> float:
    """Per parameter. A class that the user names is not imported for this, and counts as Adam."""
    optim = args.optim
    tensors = {"sgd": 0, "sgdm": 1, "muon": 1}.get(optim.name, 2)
    if optim.name in OPTIMIZERS and OPTIMIZERS[optim.name].class_path.startswith("optim.") and optim.name != "muon":
        learner: type[O2NC] = plugins.load(OPTIMIZERS[optim.name].class_path)
        method = "none" if optim.hint_method is None else str(optim.hint_method)
        inputs = ("last_hint",) if plugins.names_a_file(method) else find_hint(method).inputs
        tensors = len({*learner.slots, *(HINT_SLOTS[name] for name in inputs if name in HINT_SLOTS)})
    return tensors * (1.02 if optim.state_bits == 8 or optim.name == "adamw8bit" else 4)
