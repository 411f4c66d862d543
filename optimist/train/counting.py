"""What a global batch holds, over all ranks. It is needed first, so that every micro-batch gets its exact weight."""

import math

from optimist.causal_lm import CausalLM
from optimist.distributed.strategy import ReadBatch, Strategy
from optimist.interfaces import Batch, GradStats, Objective
from optimist.objectives.catalog import keeps_batches


class BatchCounter:
    """The next batch's counts can travel with the flags of the step before it, which saves an all-reduce."""

    def __init__(self, strategy: Strategy, model: CausalLM, objective: Objective) -> None:
        self.strategy, self.model, self.objective = strategy, model, objective
        self._known: dict[tuple[ReadBatch, range], list[float]] = {}

    def own_ahead(self, read: ReadBatch, positions: range) -> list[float]:
        """This rank's counts, for `remember` once summed. Empty for an objective that may change batches."""
        can_tell = positions and self.strategy.data_ranks > 1 and keeps_batches(self.objective)
        return self._own(self.strategy.micro_batches(read, positions)) if can_tell else []

    def remember(self, read: ReadBatch, positions: range, sums: list[float]) -> None:
        self._known = {(read, positions): [total / self.strategy.dims.model for total in sums]} if sums else {}

    def totals(self, read: ReadBatch, positions: range, batches: list[Batch]) -> GradStats:
        """`batches` are this rank's."""
        counts = self._known.get((read, positions)) or self._own(batches)
        if self.strategy.data_ranks > 1 and (read, positions) not in self._known:
            counts = self.strategy.sum(*counts)
        count, tokens, flops = map(float, counts)
        return GradStats(math.nan, math.nan, count, int(tokens), flops, local_denominator=count)

    def _own(self, batches: list[Batch]) -> list[float]:
        real = [batch for batch in batches if batch.tokens]
        return [sum(map(count, real)) for count in (self.objective.count, lambda batch: batch.tokens, self.model.flops)]
