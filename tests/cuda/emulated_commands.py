"""Runs command lines on the emulated GPU, all in one process, and writes what happened in each as JSON."""

# ruff: noqa: E402

import contextlib
import ctypes
import gc
import io
import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

ctypes.CDLL("./guard.so")  # before torch finds out that there is no CUDA

import emulator
import torch

from optimist.callbacks import loggers
from optimist.cli.main import main
from optimist.model import attention
from optimist.model.hf import adapters
from optimist.train.trainer import Trainer

USUAL_STEP = 3  # it follows a step, and nothing is saved or validated in it


def run(words, card=None, stdin="", patches=None):
    """`patches` has a return value for each function that it names."""
    emulator.card, found = emulator.Card(**(card or {})), {}
    emulator.card.capability = tuple(emulator.card.capability)
    attention._flash_kernels.clear()
    run_step = Trainer._run_step

    def recording(trainer):
        if trainer.state.step == USUAL_STEP:
            found.update(waits=list(emulator.card.waits), calls=list(emulator.card.calls))
        emulator.card.waits, emulator.card.calls = [], []
        return run_step(trainer)

    output = io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Trainer, "_run_step", recording))
        stack.enter_context(mock.patch.object(sys, "stdin", io.StringIO(stdin)))
        for name, value in (patches or {}).items():
            stack.enter_context(mock.patch(name, return_value=value))
        stack.enter_context(contextlib.redirect_stdout(output))
        stack.enter_context(contextlib.redirect_stderr(output))
        try:
            status = main(words)
        except Exception:
            status = traceback.format_exc()
    return {"status": status, "output": output.getvalue(), "calls": emulator.card.calls} | found


if __name__ == "__main__":
    commands, results = sys.argv[1:]
    adapters.import_peft()  # on a GPU, it would have bitsandbytes look for CUDA's libraries
    with contextlib.suppress(ImportError):
        import peft.tuners.lora.bnb  # noqa: F401
    import torch._dynamo  # noqa: F401

    loggers.plot_losses = lambda folder: None
    gc.freeze()
    emulator.install(int(os.environ.get("WORLD_SIZE", "1")))
    found = {name: run(**command) for name, command in json.loads(Path(commands).read_text()).items()}
    if os.environ.get("RANK", "0") == "0":
        Path(results).write_text(json.dumps(found))
