"""The records in checkpoint.json. Their keys are a stored format, so they are written out here and never derived."""

from dataclasses import dataclass
from typing import Any

from optimist.distributed.topology import Topology
from optimist.interfaces import Best, Cooldown, TrainState


@dataclass(frozen=True)
class AutoSettings:
    """What `auto` chose. A resumed run takes them over, so that it repeats bit for bit."""

    topology: Topology
    strategy: str
    shard_size: int
    micro_batch_size: int
    micro_batch_basis: list[Any]
    """The settings for which the micro-batch size was chosen."""
    compile_blocks: bool
    fuse_optimizer: bool
    fuse_layers: bool = False
    kernel: str = "torch"


def settings_to_dict(settings: AutoSettings) -> dict[str, Any]:
    topology = settings.topology
    return {
        "layout": [topology.accelerator, topology.devices, topology.nodes, topology.tensor_parallel],
        **({"pipeline_parallel": topology.pipeline_parallel} if topology.pipeline_parallel > 1 else {}),
        **({"context_parallel": topology.context_parallel} if topology.context_parallel > 1 else {}),
        "strategy": settings.strategy,
        "shard_size": settings.shard_size,
        "micro_batch_size": settings.micro_batch_size,
        "micro_batch_basis": settings.micro_batch_basis,
        "compiles_blocks": settings.compile_blocks,
        "fuses_optimizer": settings.fuse_optimizer,
        **({"fuses_layers": True} if settings.fuse_layers else {}),
        **({"kernel": settings.kernel} if settings.kernel != "torch" else {}),
    }


def settings_from_dict(stored: dict[str, Any]) -> AutoSettings:
    accelerator, devices, nodes, tensor_parallel = stored["layout"]
    later_sizes = (stored.get(name, 1) for name in ("pipeline_parallel", "context_parallel"))
    return AutoSettings(
        topology=Topology(accelerator, devices, nodes, tensor_parallel, *later_sizes),
        strategy=stored["strategy"],
        shard_size=stored["shard_size"],
        micro_batch_size=stored["micro_batch_size"],
        micro_batch_basis=stored["micro_batch_basis"],
        compile_blocks=stored["compiles_blocks"],
        fuse_optimizer=stored["fuses_optimizer"],
        fuse_layers=stored.get("fuses_layers", False),
        kernel=stored.get("kernel", "torch"),
    )


# Each stored key, and the attribute that it holds.
_STATE_KEYS = {
    "step": "step",
    "samples": "samples",
    "cursor": "data_position",
    "tokens": "tokens",
    "grad_evals": "grad_evals",
    "skipped_in_a_row": "skipped_in_a_row",
    "rollbacks": "rollbacks",
    "rate_factor": "lr_factor",
}
_COOLDOWN_KEYS = ("start", "steps", "initial", "shape")
_BEST_KEYS = {
    "metric": "metric",
    "value": "value",
    "step": "step",
    "validations_since": "validations_since",
    "last_judged_step": "last_judged_step",
}


def state_to_dict(state: TrainState) -> dict[str, Any]:
    best = state.best and {key: getattr(state.best, name) for key, name in _BEST_KEYS.items()}
    stored = {key: getattr(state, name) for key, name in _STATE_KEYS.items()} | {"best": best}
    if state.cooldown:
        stored["cooldown"] = {key: getattr(state.cooldown, key) for key in _COOLDOWN_KEYS}
    return stored


def state_from_dict(stored: dict[str, Any]) -> TrainState:
    best = stored["best"] and Best(**{name: stored["best"][key] for key, name in _BEST_KEYS.items()})
    cooldown = Cooldown(*(stored["cooldown"][key] for key in _COOLDOWN_KEYS)) if "cooldown" in stored else None
    return TrainState(**{name: stored[key] for key, name in _STATE_KEYS.items()}, best=best, cooldown=cooldown)
