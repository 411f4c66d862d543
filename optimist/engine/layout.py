"""Which devices a run gets. torch is imported only where the arguments leave that open."""

import os
from typing import NamedTuple

from args import PretrainArgs, UsageError


class Layout(NamedTuple):
    accelerator: str
    devices: int
    nodes: int

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def find_layout(args: PretrainArgs) -> Layout:
    gpus = 0 if args.accelerator == "cpu" else count_gpus()
    if args.accelerator == "cuda" and not gpus:
        raise UsageError("accelerator is cuda, but torch finds no GPU. Use --accelerator cpu.", "accelerator")
    devices, nodes = max(1, gpus) if args.devices == "auto" else args.devices, args.num_nodes
    if "TORCHELASTIC_RUN_ID" in os.environ:
        per_node, ranks = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
        if args.devices not in ("auto", per_node) or nodes not in (1, ranks // per_node):
            raise UsageError(f"torchrun started {ranks} processes, {per_node} a node. Leave out devices and num_nodes.")
        devices, nodes = per_node, ranks // per_node
    if devices > gpus > 0:
        raise UsageError(f"devices is {devices}, but this machine has {gpus} GPUs.", "devices")
    return Layout("cuda" if gpus else "cpu", devices, nodes)
