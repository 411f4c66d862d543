"""Schedulers, shells, loggers and file systems as a cluster has them."""

import contextlib
import errno
import fcntl
import os
import pty
import signal
import socket
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from conftest import ROOT, assert_same_run, finish, full_disk, metrics, records, start
from helpers import wait_for_steps

from optimist.checkpoint.streaming import stream_state_dict
from optimist.distributed import cluster
from optimist.utils import files

STEP = dict(SLURM_NTASKS="4", SLURM_NNODES="1", SLURM_STEP_ID="0", SLURM_PROCID="0")
ASK = "from optimist.distributed.cluster import launcher_job; print('job:', launcher_job())"


@pytest.mark.parametrize(
    ("variables", "is_job"),
    [({"SLURM_JOB_NAME": "interactive"}, True), ({"SLURM_JOB_NAME": "zsh"}, False), ({"SLURM_PTY_PORT": "1"}, False)],
)
def test_without_the_tasks_process_the_variables_decide(monkeypatch, variables, is_job):
    for name, value in (STEP | variables).items():
        monkeypatch.setenv(name, value)
    assert cluster.launcher_job() == (("srun", 4, 4) if is_job else None)


def test_a_command_typed_in_a_shell_is_alone_and_one_in_a_script_is_a_task():
    variables = os.environ | STEP | {"SLURM_JOB_NAME": "bash", "SLURM_PTY_PORT": "1"}  # an inner srun inherits them
    line = f'SLURM_TASK_PID=$$ {sys.executable} -c "{ASK}"; true\n'
    Path("task.sh").write_text(line)
    options = dict(env=variables, capture_output=True, text=True)
    assert "job: None" in subprocess.run(["bash", "--norc"], input=line, **options).stdout
    assert "job: ('srun', 4, 4)" in subprocess.run(["bash", "task.sh"], **options).stdout


def test_a_rank_that_waits_says_for_whom(monkeypatch, capsys):
    for name, value in (STEP | {"MASTER_ADDR": "node1", "MASTER_PORT": "7"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(cluster, "QUIET_WAIT_SECONDS", 0)
    with cluster.reporting_a_long_wait():
        while not (said := capsys.readouterr().err):
            time.sleep(0.01)
    assert "waiting for the other 3 ranks, at node1:7" in said and "env -u SLURM_NTASKS" in said


def test_gloo_gets_an_interface_where_the_hosts_name_is_loopback(monkeypatch):
    own = [
        (name, each.address)
        for name, all_of_it in psutil.net_if_addrs().items()
        for each in all_of_it
        if each.family == socket.AF_INET
    ]
    name, address = next(((name, address) for name, address in own if not address.startswith("127.")), (None, None))
    if name is None:
        pytest.skip("this machine has only a loopback interface")
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(socket, "gethostbyname", lambda host: "127.0.1.1")
    cluster.select_gloo_interface("127.0.0.1")
    assert not os.environ
    cluster.select_gloo_interface(address)
    assert os.environ == {"GLOO_SOCKET_IFNAME": name}


def test_a_file_system_without_locks_or_folder_fsync(run, monkeypatch):
    run("usual", "--train.save_interval 2")
    fsync = os.fsync

    def fail(code):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", lambda *_: fail(errno.ENOLCK))
    monkeypatch.setattr(os, "fsync", lambda fd: fail(errno.EINVAL) if stat.S_ISDIR(os.fstat(fd).st_mode) else fsync(fd))
    monkeypatch.setattr(files, "_devices_without_locks", set())
    assert run("bare", "--train.save_interval 2 --data.cache_dir cache").count("has no file locks") == 1
    assert_same_run("usual", "bare")


def test_two_nodes_may_fill_one_cache_entry_at_once(monkeypatch):
    """As where a lock holds on one node only."""
    monkeypatch.setattr(files, "locked", lambda path: contextlib.nullcontext())

    def build_while_another_node_does(folder):
        (folder / "first half").touch()
        monkeypatch.setattr(files, "_HOST", "another")
        files.cached_folder(Path("entry"), lambda other: (other / "theirs").touch())
        assert (folder / "first half").exists()

    files.cached_folder(Path("entry"), build_while_another_node_does)
    assert [path.as_posix() for path in Path().rglob("*")] == ["entry", "entry/theirs"]


def test_a_streamed_state_dict_is_one_that_torch_loads():
    tensors = {"a": torch.randn(3, 5), "b": torch.randn(7).bfloat16(), "c": torch.tensor(4), "d": torch.empty(0, 2)}
    stream_state_dict(tensors.items(), Path("weights.pth"))
    for mmap in (False, True):
        torch.testing.assert_close(torch.load("weights.pth", weights_only=True, mmap=mmap), tensors, rtol=0, atol=0)


@pytest.mark.slow
def test_a_closed_terminal_saves_and_wandb_neither_asks_nor_fails_the_run(tiny):
    """Every process gets the signal, as from a scheduler."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("WANDB")}
    variables |= {
        "HOME": str(Path.cwd()),
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "TERM": "xterm",
    }
    command = [sys.executable, "-m", "optimist", "pretrain", "--config", tiny, "--out_dir=run", "--logger_name=wandb"]
    controller, terminal = pty.openpty()
    os.set_blocking(controller, False)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = subprocess.Popen(
        [*command, "--train.max_steps=99999", "--train.log_interval=5"],
        env=variables,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # pytest itself may run under nohup
        **streams,
    )
    os.close(terminal)
    try:
        wait_for_steps(process, "run", 2)
        assert b"logs offline" in os.read(controller, 1 << 16)
        os.close(controller)
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
        process.send_signal(signal.SIGHUP)
        assert process.wait(120) == 75
    finally:
        process.kill()
    assert records("run/events.jsonl")[-1]["event"] == "stop" and any(Path("run").glob("step-*"))


@pytest.mark.slow
def test_under_nohup_a_hangup_changes_nothing(tiny):
    flags = ["--config", tiny, "--out_dir=run", "--train.max_steps=150"]
    process = start("pretrain", *flags, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    wait_for_steps(process, "run", 2)
    process.send_signal(signal.SIGHUP)
    finish(process)
    assert len(metrics("run")) == 150


def test_a_full_disk_is_a_message_and_leaves_nothing(run, optimist, base):
    with full_disk(3000):
        tokenizer = run("run", "--data.cache_dir cache", status=1)
        export = optimist("export", base, "exported", status=1)
    assert "cannot write the cache cache/tokenizers/" in tokenizer and "exported: [Errno 27] File too large" in export
    assert all(path.name.endswith(".lock") for path in Path().rglob("*") if path.is_file())


HANGING = """
import sys, time, optimist
from optimist.checkpoint import format

def slow_and_then_stuck(*args):
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        pass
    print("it was left to work", flush=True)
    time.sleep(1000)

class Hang(optimist.Callback):
    on_train_start = slow_and_then_stuck

args = optimist.load_config("pretrain", sys.argv[1], overrides={"out_dir": sys.argv[2], "train.stall_timeout": 2})
format.save_tensors = slow_and_then_stuck
optimist.pretrain(args, callbacks=[Hang()] if sys.argv[2] == "starting" else [])
"""


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["starting", "saving"])
def test_the_watchdog_tells_slow_work_from_a_hang(tiny, phase):
    command = [sys.executable, "-c", HANGING, tiny, phase]
    output = finish(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True), status=1)
    assert "it was left to work" in output and f"while it was {phase}, no rank did any work" in output


@pytest.mark.slow
@pytest.mark.thorough
def test_a_pipeline_survives_a_killed_rank_and_a_lost_node():
    command = [sys.executable, ROOT / "scripts/inject_node_faults.py", "--layouts=pipeline", "--kills=0"]
    output = finish(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
    assert "after a killed rank and a lost node" in output
