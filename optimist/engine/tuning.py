"""What `auto` chooses. A checkpoint keeps the choices, so that a resumed run repeats bit for bit."""

from dataclasses import dataclass
from typing import Any

from args import PretrainArgs
from optim.fusion import missing_compiler
from optimist import console
from optimist.engine.plan import Plan

AUTO_MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
# The work, per device, from which compiling repays its own time. docs/performance.md has the measurements.
FUSED_STEP_PAYS_FROM_PARAMETER_UPDATES = 1e9
COMPILED_BLOCKS_PAY_FROM_FLOPS = {"cpu": 1e14, "cuda": 1e16}


@dataclass(frozen=True)
class Choices:
    micro_batch_size: int
    compiles_blocks: bool
    fuses_optimizer: bool
    device: str


def choose(
    args: PretrainArgs, plan: Plan, parameters: int, flops: float, device: str, before: dict[str, Any] | None
) -> Choices:
    """`flops` is one device's share of the run. `before` is what the run chose when it was last saved."""
    auto = Choices(
        micro_batch_size=max(1, AUTO_MICRO_BATCH_TOKENS[device] // plan.length),
        compiles_blocks=flops >= COMPILED_BLOCKS_PAY_FROM_FLOPS[device],
        fuses_optimizer=parameters * plan.total_steps >= FUSED_STEP_PAYS_FROM_PARAMETER_UPDATES,
        device=device,
    )
    if before is not None and before["device"] == device:
        auto = Choices(**before)
    blocks, optimizer = (auto.compiles_blocks, auto.fuses_optimizer) if args.compile == "auto" else (args.compile,) * 2
    if args.compile and (compiler := missing_compiler()):
        console.warn(f"there is no C++ compiler ({compiler}), so nothing is compiled and long runs are slower.")
        blocks = optimizer = False
    size = args.train.micro_batch_size
    return Choices(auto.micro_batch_size if size == "auto" else size, blocks, optimizer, device)
