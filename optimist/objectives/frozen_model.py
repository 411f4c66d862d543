"""A second model for an objective, such as a teacher or a reference. It sees a batch as the model in training does."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from args import UsageError
from optimist.callbacks.base import TrainerView
from optimist.causal_lm import CausalLM
from optimist.data.tokenizer import Tokenizer, has_tokenizer
from optimist.distributed.fsdp import FSDP
from optimist.distributed.strategy import Strategy
from optimist.interfaces import Batch, Head
from optimist.model.loading.backends import LoadOptions
from optimist.model.loading.checkpoints import find_model
from optimist.model.loading.saved_model import SavedModel
from optimist.model.loading.state_dict import WeightSource

T = TypeVar("T")


class FrozenModel:
    """Any checkpoint, without gradients or dropout. It keeps packed samples apart, and is sharded if the run is.

    Args:
        checkpoint: As for `optimist.load`.
        options: For Optimist's own use.
    """

    def __init__(self, checkpoint: str | os.PathLike, options: LoadOptions | None = None) -> None:
        options = options or LoadOptions()
        self.name = os.fspath(checkpoint)
        self._saved = SavedModel(find_model(self.name, "the second model", options), options=options)

    def fingerprint(self) -> list[str]:
        """Of its weights, for `Objective.identity`."""
        return self._saved.fingerprint()

    def check_vocabulary(self, tokenizer: Tokenizer | None) -> None:
        """Refuses a tokenizer that gives any id another meaning. Equal sizes would not show that."""
        if not (tokenizer and has_tokenizer(self._saved.folder)):
            raise UsageError(f"{self.name} and the model in training both need a tokenizer, to compare their tokens.")
        theirs, ours = (each.backend.get_vocab() for each in (Tokenizer(self._saved.folder), tokenizer))
        if different := sorted(theirs.items() ^ ours.items(), key=lambda item: item[::-1]):
            token = different[0][0]
            ids = f"{token!r} is {theirs.get(token, 'absent')} there, and {ours.get(token, 'absent')} here"
            raise UsageError(f"{self.name} has another vocabulary than the model in training: {ids}.")

    def setup(self, trainer: TrainerView) -> None:
        """Loads it. Call it on every rank, from `Objective.setup`."""
        strategy, spec, length = trainer.strategy, self._saved.spec, trainer.model.max_seq_length
        if strategy.dims.tensor * strategy.dims.pipeline > 1:
            raise UsageError("a second model cannot follow tensor_parallel or pipeline_parallel. Use strategy fsdp.")
        if length > (spec.context_length or length):
            raise UsageError(
                f"{self.name} has a context of {spec.context_length:,}. Lower train.max_seq_length to that."
            )
        model = spec.build(length, WeightSource(self._saved.merged_weights())).requires_grad_(False).eval()
        if isinstance(strategy, FSDP):
            self._strategy: Strategy = FSDP(trainer.fabric, trainer.args, strategy.shard_size)
        else:
            self._strategy = _Whole(trainer.fabric, trainer.args)
        self._strategy.kernel = strategy.kernel
        self._strategy.setup(model, initialize=True)

    def run(self, batch: Batch, function: Callable[[Tensor, Head], T]) -> T:
        """Returns `function(hidden, head)`. Its head is valid only in there. All ranks must call it together."""
        results, records_gradients = [], torch.is_grad_enabled()

        def call(hidden: Tensor, head: Head, batch: Batch) -> Tensor:
            with torch.set_grad_enabled(records_gradients):
                results.append(function(hidden, head))
            return hidden

        with torch.no_grad():
            self._strategy.forward(batch, call)
        return results[0]


class _Whole(Strategy):
    def setup(self, model: CausalLM, initialize: bool) -> dict[str, nn.Parameter]:
        self._load_unsharded(model, initialize)
        model.to(self.fabric.device, self.compute_dtype)
        return {}
