"""GPUs that a run can be planned for. The peaks are dense, without the sparsity that data sheets count double."""

from typing import NamedTuple


class GPU(NamedTuple):
    gigabytes: int
    fp32_teraflops: float
    half_teraflops: float
    has_bf16: bool = True

    def peak_flops(self, precision: str) -> float:
        return 1e12 * (self.fp32_teraflops if precision == "32-true" else self.half_teraflops)


# The peaks are those in Lightning's throughput table, but for the H200, which has the H100's.
GPUS = {
    "h100": GPU(80, 66.9, 989.4),
    "h200": GPU(140, 66.9, 989.4),
    "a100": GPU(80, 19.5, 312),
    "a100-40gb": GPU(40, 19.5, 312),
    "a10g": GPU(22, 31.2, 125),
    "l4": GPU(22, 30.3, 121),
    "t4": GPU(15, 8.1, 65, has_bf16=False),
}
