"""Start-up, resuming and reading speed on a corpus of a trillion tokens: 10,000 sparse Megatron files.

It needs a file system with sparse files, and about 100 MB of real space. The commands run under a limit of 1,024 open
files. The reading speed is also given for a token cache and for real data, since a sparse file's holes cost no I/O.
"""

import argparse
import json
import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from optimist.config.parse import parse
from optimist.data.pretrain.corpus import load_corpus
from optimist.data.sampler import Sampler
from optimist.utils.files import fingerprint

LENGTH, DOCUMENTS = 2048, 100


def write_megatron(prefix: Path, tokens: int, is_sparse: bool) -> None:
    lengths = np.full(DOCUMENTS, tokens // DOCUMENTS, "<i4")
    offsets, bounds = 2 * (np.cumsum(lengths, dtype="<i8") - lengths), np.arange(DOCUMENTS + 1, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, DOCUMENTS, DOCUMENTS + 1)
    prefix.parent.mkdir(exist_ok=True)
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + bounds.tobytes())
    with prefix.with_suffix(".bin").open("wb") as file:
        if not is_sparse:
            np.random.default_rng(0).integers(512, size=tokens, dtype="<u2").tofile(file)
        file.truncate(2 * tokens)


def timed_command(title: str, *flags: object) -> None:
    def limit_open_files() -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    command, started = [sys.executable, "-m", "optimist", "pretrain", *map(str, flags)], time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=limit_open_files)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != 75:
        raise SystemExit(f"{title} failed")
    print(f"{title}: {time.perf_counter() - started:.1f} s and {usage.ru_maxrss / 1e3:.0f} MB, to a saved checkpoint")


def move_late(checkpoint: Path, step: int, batch: int) -> None:
    """Only the counters tell a late checkpoint from an early one."""
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    del manifest["checksum"]
    manifest["progress"] |= {"step": step, "samples": step * batch, "cursor": step * batch}
    (checkpoint / "checkpoint.json").write_text(json.dumps(manifest | {"checksum": fingerprint(manifest)}))
    checkpoint.rename(checkpoint.with_name(f"step-{step:08d}"))


def reading_speed(title: str, *flags: str) -> None:
    sampler = Sampler(load_corpus(parse(list(flags)), None, None).training_samples(LENGTH), seed=0)
    for _ in range(2):  # the first pass warms the disk's cache
        started = time.perf_counter()
        tokens = sum(sampler.batch(range(start, start + 8)).tokens for start in range(0, 8000, 8))
    print(f"{title}: {tokens / (time.perf_counter() - started) / 1e6:.1f}M tokens/s in shuffled samples of {LENGTH:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    files = parser.parse_args().files
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for index in range(files):
            write_megatron(folder / f"sparse/{index:05}", 10**8, is_sparse=True)
        flags = [
            "--data.path",
            folder / "sparse",
            "--out_dir",
            folder / "run",
            "--train.max_time",
            1e-9,
            "--compile=false",
        ]
        flags += ["--size=100K", "--train.epochs=1", "--train.global_batch_size=64", "--train.max_seq_length=256"]
        timed_command("The first step", *flags)
        move_late(folder / "run/step-00000001", step=files * 10**8 // (64 * 256) * 9 // 10, batch=64)
        timed_command("A step at 90% of the run", *flags, "--resume=true")
        reading_speed("The sparse files", f"--data.path={folder / 'sparse'}")
        for index in range(4):
            write_megatron(folder / f"real/{index}", 10**7, is_sparse=False)
        reading_speed("Four files of random ids", f"--data.path={folder / 'real'}")
        reading_speed("The default corpus's cache", f"--data.cache_dir={folder}")


if __name__ == "__main__":
    main()
