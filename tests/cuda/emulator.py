"""A GPU for a CPU build of torch. It proves the logic of the CUDA branches, and says nothing about speed or memory.

Its tensors say that they are on cuda:0, keep their values on the CPU, follow CUDA's autocast rules, and refuse to mix
with CPU tensors. Whatever would make the host wait for a real GPU is recorded. `install` cannot be undone.
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
SOURCE = str(Path(__file__).parents[2] / "optim")  # and optimist

COPIES = {aten.copy_.default, aten._foreach_copy_.default}
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
READS = {aten._local_scalar_dense.default, aten.is_nonzero.default, aten.equal.default, aten.allclose.default}
SIZED_BY_VALUES = {aten.nonzero.default, aten.masked_select.default, aten.repeat_interleave.Tensor}


@dataclass
class Card:
    """What the GPU is like, and what has happened on it."""

    capability: tuple[int, int] = (9, 0)
    memory: int = 80 * 10**9
    largest_tensor: float = float("inf")  # in bytes. A larger result runs out of memory
    waits: list[str] = field(default_factory=list)
    calls: list[tuple] = field(default_factory=list)  # each operation's name, with its first input's dtype and size
    communicated: set[int] = field(default_factory=set)  # storages. DDP gets its buckets back from gloo unwrapped


card = Card()


def wait():
    frame = sys._getframe()
    while frame.f_back and not frame.f_code.co_filename.startswith(SOURCE):
        frame = frame.f_back
    card.waits.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = dict(strides=values.stride(), storage_offset=values.storage_offset(), dtype=values.dtype)
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, **layout, device=CUDA)
        tensor.on_host = values
        return tensor

    def __tensor_flatten__(self):
        return ["on_host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return GpuTensor(inner["on_host"])

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch(operation, types, args, kwargs or {})

    def __repr__(self):
        return f"GpuTensor({self.on_host})"

    def tolist(self):
        wait()
        return self.on_host.tolist()


def dispatch(operation, types, args, kwargs):
    if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
        return NotImplemented  # they come back with their local tensors
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    on_gpu = [each for each in tensors if isinstance(each, GpuTensor)]
    target = kwargs.get("device") or (
        tree_leaves(args[0])[0].device if operation in COPIES else CUDA if on_gpu else CPU
    )
    to_gpu = torch.device(target).type == "cuda"
    if not (on_gpu or to_gpu):
        return operation(*args, **kwargs)
    check_devices(operation, args, kwargs, tensors, to_gpu)
    if operation is aten.record_stream.default:
        return None
    if on_gpu:
        card.calls.append((operation.__name__.partition(".")[0], str(on_gpu[0].dtype), on_gpu[0].numel()))

    plain_args, plain_kwargs = tree_map_only(GpuTensor, lambda tensor: tensor.on_host, (args, kwargs))
    if to_gpu and kwargs.get("device"):
        plain_kwargs["device"] = CPU
    if operation is aten.histc.default:  # the CPU's takes no integers
        plain_args = (plain_args[0].float(), *plain_args[1:])
    result = operation(*plain_args, **plain_kwargs)
    if torch.Tag.inplace_view in operation.tags:
        with no_dispatch():
            args[0].as_strided_(result.shape, result.stride(), result.storage_offset())
    if operation.namespace == "c10d":  # they work in place, and return their outputs with a handle
        card.communicated |= {each.on_host.untyped_storage().data_ptr() for each in on_gpu}
        return (args[0], result[-1]) if isinstance(result, tuple) else result
    changed = {id(each.on_host): each for each in on_gpu} if operation._schema.is_mutable else {}

    def wrap(values):
        if values.nbytes > card.largest_tensor:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return changed[id(values)] if id(values) in changed else GpuTensor(values)

    return tree_map_only(torch.Tensor, wrap, result) if to_gpu else result


def check_devices(operation, args, kwargs, tensors, to_gpu):
    on_host = [each for each in tensors if each.device == CPU and each.ndim]
    if operation in COPIES or operation is aten._to_copy.default:
        is_blocking = not (kwargs.get("non_blocking") or args[2:] == (True,))
        source = tree_leaves(args[operation in COPIES])[0]
        from_gpu = source.is_cuda or source.untyped_storage().data_ptr() in card.communicated
        must_wait = is_blocking and from_gpu != to_gpu and (from_gpu or source.ndim > 0)
    elif operation in INDEXING and args[0].is_cuda:
        must_wait = any(index is not None and (index.dtype == torch.bool or index.is_cpu) for index in args[1])
    elif on_host and any(each.is_cuda for each in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    else:
        must_wait = operation in READS or operation in SIZED_BY_VALUES
    if must_wait:
        wait()


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch(operation, types, args, kwargs or {})


class Functions(TorchFunctionMode):
    """For what torch does before it dispatches."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, first = kwargs or {}, args[0] if args else None
        if function in (torch.tensor, torch.as_tensor) and torch.device(kwargs.get("device") or CPU).type == "cuda":
            return function(*args, **kwargs | {"device": first.device if torch.is_tensor(first) else CPU}).to(CUDA)
        if isinstance(first, GpuTensor):
            if function is torch.Tensor.new_tensor:
                return torch.tensor(args[1], dtype=kwargs.get("dtype", first.dtype)).to(CUDA)
            if function == torch.Tensor.data.__set__ and isinstance(args[1], GpuTensor):
                first.on_host = args[1].on_host
            if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
                parts = args[1] if isinstance(args[1], tuple) else (args[1],)
                index = tuple(torch.as_tensor(p) if isinstance(p, list | range | np.ndarray) else p for p in parts)
                values = [v if torch.is_tensor(v) else first.new_full((), v) for v in args[2:]]
                args = (first, index, *values)
        return function(*args, **kwargs)


def flash_attention(q, k, v, bounds, is_causal, scale, window_size_left, window_size_right):
    """As flash attention documents it, and with its limits."""
    assert card.capability >= (8, 0) and q.dtype == k.dtype == v.dtype and q.itemsize == 2
    assert bounds.dtype == torch.int32 and (is_causal or window_size_right == 0)
    samples = torch.bucketize(torch.arange(len(q)), bounds, right=True)
    back = torch.arange(len(q))[:, None] - torch.arange(len(q))
    allowed = (
        (samples[:, None] == samples) & (back >= 0) & (back <= (len(q) if window_size_left < 0 else window_size_left))
    )
    group = q.size(1) // k.size(1)
    keys, values = (each.float().repeat_interleave(group, 1).transpose(0, 1) for each in (k, v))
    scale = scale or q.size(-1) ** -0.5
    scores = (q.float().transpose(0, 1) @ keys.mT * scale).masked_fill(~allowed, -torch.inf)
    return scores.softmax(-1), keys, values, scale


def flash_forward(q, k, v, bounds, _, longest, __, dropout, is_causal, return_debug_mask, **options):
    assert longest >= bounds.diff().max() and not dropout
    window = options["window_size_left"], options["window_size_right"]
    weights, _, values, _ = flash_attention(q, k, v, bounds, is_causal, options.get("scale"), *window)
    return (weights @ values).transpose(0, 1).contiguous().to(q.dtype), *(torch.empty(0) for _ in range(4))


def flash_backward(grad, q, k, v, out, sums, bounds, *others, scale=None, **window):
    weights, keys, values, scale = flash_attention(q, k, v, bounds, others[4], scale, **window)
    grad = grad.float().transpose(0, 1)
    weights_grad = grad @ values.mT
    scores_grad = weights * (weights_grad - (weights_grad * weights).sum(-1, keepdim=True)) * scale
    grads = scores_grad @ keys, scores_grad.mT @ q.float().transpose(0, 1), weights.mT @ grad
    pairs = zip(grads, (q, k, v), strict=True)
    return tuple(g.unflatten(0, (x.size(1), -1)).sum(1).transpose(0, 1).contiguous().to(x.dtype) for g, x in pairs)


class Inert:
    """A stream or an event."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return Inert

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


def install(devices):
    """Each process has one of the `devices`, and calls it cuda:0. device_guard.cpp must be loaded before torch."""
    kernels = install.kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("_flash_attention_forward", flash_forward, "CPU")
    kernels.impl("_flash_attention_backward", flash_backward, "CPU")

    def properties():
        major, minor = card.capability
        return SimpleNamespace(total_memory=card.memory, major=major, minor=minor, name="NVIDIA H100 80GB HBM3")

    answers = dict(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: devices,
        current_device=lambda: 0,
        get_device_capability=lambda: card.capability,
        get_device_properties=properties,
        get_device_name=lambda: properties().name,
        is_bf16_supported=lambda: card.capability >= (8, 0),
        mem_get_info=lambda: (card.memory, card.memory),
        memory_reserved=lambda: 0,
        max_memory_allocated=lambda: 10**6,
        get_rng_state=lambda: torch.zeros(16, dtype=torch.uint8),
        get_rng_state_all=list,
        is_current_stream_capturing=lambda: False,
        synchronize=wait,
    )
    unused = "_lazy_init set_device empty_cache reset_peak_memory_stats manual_seed manual_seed_all set_rng_state"
    answers |= dict.fromkeys(unused.split(), lambda: None)
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer())
    torch.cuda.Stream = torch.cuda.Event = torch.Event = torch.cuda.current_stream = torch.cuda.stream = Inert
    torch.cuda.default_generators = (torch.Generator(),)

    start_group = dist.init_process_group
    dist.init_process_group = lambda backend=None, *args, device_id=None, **kwargs: start_group("gloo", *args, **kwargs)
    for name, replacement in {
        "lightning.fabric.accelerators.CUDAAccelerator.get_parallel_devices": staticmethod(
            lambda ids: [CUDA] * len(ids)
        ),
        "torch.Tensor.pin_memory": torch.Tensor.clone,
        "torch.optim.Optimizer._accelerator_graph_capture_health_check": lambda self: None,
        "torch.distributed.Logger.set_runtime_stats_and_log": lambda self: None,
        "torch.distributed.fsdp._fully_shard._fsdp_param.free_storage": lambda tensor: None,
        "torch.distributed.fsdp._fully_shard._fsdp_param.alloc_storage": lambda tensor: None,
    }.items():
        mock.patch(name, replacement).start()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)  # the modes belong to this thread
    Functions().__enter__()
    Operations().__enter__()
