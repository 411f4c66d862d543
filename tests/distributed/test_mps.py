"""`--accelerator mps`, as far as a machine without one can tell: the refusals, and the settings that a Mac gets."""

import pytest
import torch
from lightning.fabric.accelerators import MPSAccelerator

from args import PretrainArgs
from optimist.distributed.launch import is_out_of_memory, launch
from optimist.distributed.topology import Topology, find_topology
from optimist.model.loading.for_training import request_model
from optimist.model.native.spec import empty_model
from optimist.planning.auto import resolve_auto_settings
from optimist.planning.memory import MemoryModel


@pytest.fixture
def has_mps(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "this machine has no MPS device"),
        ("--devices 2", "runs on one device, but devices x num_nodes is 2"),
        ("--num_nodes 2", "runs on one device, but devices x num_nodes is 2"),
        ("--strategy fsdp", "cannot take strategy fsdp"),
        ("--tensor_parallel 2", "cannot take tensor_parallel 2"),
        ("--optim.state_bits 8", "cannot take optim.state_bits 8"),
        ("--optim.name adamw8bit", "cannot take optim.name adamw8bit"),
        ("--optim.name bitsandbytes.optim.Lion8bit", "cannot take optim.name bitsandbytes.optim.Lion8bit"),
        ("--compile true", "cannot take compile true"),
        ("--deterministic true", "cannot take deterministic true"),
    ],
)
def test_what_mps_cannot_do_is_refused_by_name(run, monkeypatch, tmp_path, flags, message):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: False))
    assert message in run("run", f"--accelerator mps {flags}", status=2)
    assert not (tmp_path / "run").exists()


def test_qlora_is_refused(tune):
    flags = "--accelerator mps --lora.r 4 --quantize bnb.nf4"
    assert "cannot take quantize bnb.nf4" in tune("run", flags, status=2)


def test_auto_never_picks_mps(has_mps):
    assert find_topology(PretrainArgs()).accelerator == "cpu"


@pytest.mark.parametrize("precision", [None, "bf16-mixed", "16-mixed"])
def test_fabric_gets_one_mps_device(has_mps, precision):
    with launch(PretrainArgs(accelerator="mps", precision=precision)) as fabric:
        assert (fabric.device, fabric.world_size) == (torch.device("mps", 0), 1)
        assert fabric.strategy.precision.precision == (precision or "32-true")
        assert precision is None or fabric.strategy.precision.device == "mps"


def test_even_a_long_run_is_neither_compiled_nor_probed():
    args = PretrainArgs(accelerator="mps")
    footprint = empty_model(request_model(args).spec.config, 64).footprint("mps")
    memory = MemoryModel(args, footprint, Topology("mps", 1, 1), "32-true", 64, 16e9)
    decision = resolve_auto_settings(memory, total_steps=10**9, total_flops=1e20, may_shard=True, saved=None)
    assert not (decision.settings.compile_blocks or decision.settings.fuse_optimizer or decision.needs_probe)


def test_running_out_of_memory_on_mps_is_recognized():
    assert is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 17.2 GiB)"))
    assert not is_out_of_memory(RuntimeError("Placeholder storage has not been allocated on MPS device!"))
