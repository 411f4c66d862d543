"""What `auto` chooses. A checkpoint keeps the choices, so that a resumed run repeats bit for bit."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from optim.fusion import missing_compiler
from optimist import console
from optimist.planning.memory import Arrangement, MemoryModel
from optimist.planning.schedule import TrainingSchedule

# The work, per device, from which compiling repays its own time. docs/performance.md has the measurements.
FUSED_STEP_PAYS_FROM_PARAMETER_UPDATES = 1e9
COMPILED_BLOCKS_PAY_FROM_FLOPS = {"cpu": float("inf"), "cuda": 1e16}


@dataclass(frozen=True)
class AutoSettings:
    layout: list[Any]
    strategy: str
    shard_size: int
    micro_batch_size: int
    micro_batch_basis: list[Any]
    """What the micro-batch was chosen for."""
    compiles_blocks: bool
    fuses_optimizer: bool


def choose(
    memory: MemoryModel, plan: TrainingSchedule, flops: float, before: dict[str, Any] | None
) -> tuple[AutoSettings, str, bool]:
    """The choices, the reason for the strategy, and whether the micro-batch is still to be probed.

    `flops` is the whole run's. `before` is what the run chose when it was last saved.
    """
    args, layout = memory.args, memory.layout
    same_layout = before is not None and before["layout"] == list(layout)
    arrangement = memory.arrangement()
    if before and same_layout and args.strategy == "auto" and before["strategy"] != arrangement.strategy:
        arrangement = Arrangement(before["strategy"], before["shard_size"], "as before the resume")
    choices = AutoSettings(
        layout=list(layout),
        strategy=arrangement.strategy,
        shard_size=arrangement.shard_size,
        micro_batch_size=memory.largest_micro_batch(arrangement.shard_size),
        micro_batch_basis=[
            *(args.train.micro_batch_size, args.train.activation_checkpointing, memory.precision),
            *(arrangement.shard_size, memory.device_bytes if layout.accelerator == "cuda" else None),
        ],
        compiles_blocks=flops / layout.ranks >= COMPILED_BLOCKS_PAY_FROM_FLOPS[layout.accelerator],
        fuses_optimizer=memory.model.trainable * plan.total_steps >= FUSED_STEP_PAYS_FROM_PARAMETER_UPDATES,
    )
    unchanged = before is not None and same_layout and before["micro_batch_basis"] == choices.micro_batch_basis
    if before and same_layout:
        kept = ["compiles_blocks", "fuses_optimizer", *["micro_batch_size"] * unchanged]
        choices = dataclasses.replace(choices, **{name: before[name] for name in kept})

    stated: dict[str, Any] = {}
    if args.train.micro_batch_size != "auto":
        stated["micro_batch_size"] = args.train.micro_batch_size
    if args.compile != "auto":
        stated |= {"compiles_blocks": args.compile, "fuses_optimizer": args.compile}
    if args.compile and (compiler := missing_compiler()):
        console.warn(f"there is no C++ compiler ({compiler}), so nothing is compiled and long runs are slower.")
        stated |= {"compiles_blocks": False, "fuses_optimizer": False}
    probes = args.train.micro_batch_size == "auto" and layout.accelerator == "cuda" and not unchanged
    return dataclasses.replace(choices, **stated), arrangement.reason, probes
