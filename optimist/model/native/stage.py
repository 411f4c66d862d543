"""A range of a GPT's blocks as a module of its own, for a pipeline."""

from collections.abc import Callable, Iterator
from typing import Any

import litgpt.model
import numpy as np
import torch
from torch import Tensor, nn

from args import UsageError
from optimist.interfaces import Head
from optimist.model.native.config import Config
from optimist.model.packing import Packing


def check_has_stages(config: Config) -> None:
    if config.router_aux_loss_coef:
        raise UsageError(
            "pipeline_parallel cannot apply: the experts' load-balancing loss spans all layers. Use strategy fsdp, or "
            "set model_config.router_aux_loss_coef to 0.",
            "pipeline_parallel",
        )


class Stage(nn.Module):
    """It shares the model's layers. The first has the embeddings too, and the last has the final norm and the head."""

    model: Any

    def __init__(self, model: Any, indices: range) -> None:
        super().__init__()
        vars(self)["model"] = model  # not as a submodule
        self.indices = indices
        self.is_first = indices.start == 0
        self.is_last = indices.stop == len(model.blocks)
        self.blocks = model.blocks[indices.start : indices.stop]
        embeddings = [model.transformer[name] for name in ("wte", "wpe") if name in model.transformer]
        self.embeddings = nn.ModuleList(embeddings if self.is_first else [])
        self.output = nn.ModuleList([model.transformer.ln_f, model.lm_head] if self.is_last else [])

    def forward(
        self, x: Tensor, head_fn: Callable[[Tensor, Head], Tensor], sequences: list[np.ndarray] | None = None
    ) -> Tensor:
        model = self.model
        packing = None if sequences is None else Packing.from_sequences(sequences, x.device)
        x = model.run_blocks(model.embed(x, packing) if self.is_first else x, self.indices, packing)
        return head_fn(model.transformer.ln_f(x), model.head()) if self.is_last else x

    def allocate(self, device: torch.device) -> None:
        self.to_empty(device=device)
        litgpt.model.GPT.reset_parameters(self.model.to_empty(device=device, recurse=False))  # the rotary tables

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        own = set(self.modules())
        return self.model.initial_weights(seed, lambda name: self.model.get_submodule(name.rpartition(".")[0]) in own)
