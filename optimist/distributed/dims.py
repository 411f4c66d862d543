"""How a job's ranks are divided among the kinds of parallelism. All arithmetic on ranks is here."""

from typing import NamedTuple


class ParallelDims(NamedTuple):
    """The size of each dimension, from the outermost. Neighboring ranks share a node, and so talk the most.

    Attributes:
        pipeline: Ranks that hold different layers.
        data: Ranks that divide the global batch.
        context: Ranks that hold different tokens of each sample.
        tensor: Ranks that hold different parts of each layer.
    """

    pipeline: int
    data: int
    context: int
    tensor: int

    @classmethod
    def from_ranks(cls, ranks: int, tensor: int, pipeline: int, context: int) -> "ParallelDims":
        return cls(pipeline, ranks // (tensor * pipeline * context), context, tensor)

    @property
    def model(self) -> int:
        """The ranks that process the same samples."""
        return self.pipeline * self.context * self.tensor

    @property
    def copies(self) -> int:
        """The ranks that compute with the same weights. They average their gradients, and FSDP shards over them."""
        return self.data * self.context

    @property
    def ranks_per_stage(self) -> int:
        return self.copies * self.tensor

    def pipeline_rank(self, rank: int) -> int:
        return rank // self.ranks_per_stage

    def data_rank(self, rank: int) -> int:
        return self.tensor_group(rank) // self.context % self.data

    def tensor_group(self, rank: int) -> int:
        """Ranks of one group compute one layer together, so they must draw the same random numbers."""
        return rank // self.tensor

    def context_groups(self) -> list[list[int]]:
        span = self.context * self.tensor
        firsts = (start + offset for start in range(0, self.model * self.data, span) for offset in range(self.tensor))
        return [list(range(first, first + span, self.tensor)) for first in firsts]

    def mesh(self, shard_size: int) -> dict[str, int]:
        """The shape of the device mesh, in which FSDP divides the copies."""
        return {
            "pipeline": self.pipeline,
            "replicate": self.copies // shard_size,
            "shard": shard_size,
            "tensor": self.tensor,
        }
