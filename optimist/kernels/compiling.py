"""Whether `torch.compile` works on a device. Triton may be missing, or may not support the GPU."""

import torch
from torch import Tensor

from optimist.errors import one_line


def why_compiling_fails(device: torch.device) -> str | None:
    """It compiles a small reduction and a product, and compares them with the plain ones."""

    def function(x: Tensor) -> Tensor:
        return x.softmax(-1) * x

    x = torch.linspace(-3, 3, 256, device=device).view(4, 64)
    try:
        is_right = torch.allclose(torch.compile(function, fullgraph=True)(x), function(x), atol=1e-5)
    except Exception as error:  # Triton, its compilers and torch each have their own
        return one_line(error)
    return None if is_right else "its results differ from the plain ones"
