"""The CPU's features. They decide which kernels a run takes, where a timing would make it differ between runs."""

import functools
import timeit
from collections.abc import Mapping
from typing import Any


@functools.cache
def features() -> Mapping[str, Any]:
    import torch

    return getattr(torch.cpu, "get_capabilities", dict)()  # older versions of torch keep their default kernels


def has_bf16() -> bool:
    """On x86. Arm's bf16 is left out, since nothing has been timed on it."""
    return bool(features().get("avx512_bf16") or has_amx())


def has_amx() -> bool:
    return bool(features().get("amx_bf16"))


def has_avx2() -> bool:
    return bool(features().get("avx2") and features().get("fma3"))


def is_amd_with_avx512() -> bool:
    return bool(features().get("avx512_f")) and "AMD" in features().get("cpu_name", "")


def product_flops(dtype: Any) -> float:
    """The measured FLOP/s of a large matrix multiplication, for estimates and advice."""
    import torch

    matrix = torch.ones(1024, 1024, dtype=dtype)
    return 2 * len(matrix) ** 3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=3))
