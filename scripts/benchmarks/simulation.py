"""`plan --simulate` beside the peak memory of two real CPU processes, sampled from glibc's allocator.

torch's profiler would miss the tensors that Gloo's threads free.

With --resident it instead shows the largest process's peak memory in a whole run, as ranks are added. That includes
saving, writing final/ and resuming.
"""

import argparse
import ctypes
import gc
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import optimist
from optimist.config.parse import parse
from optimist.distributed.collectives import all_gather
from optimist.utils import console
from pretrain import load_model_and_data

MODEL = (
    "--model_name pythia-31m --model_config.vocab_size 2048 --model_config.padded_vocab_size 2048 --optim.name adamw "
    "--train.max_seq_length 256 --train.global_batch_size 8 --train.micro_batch_size 2 --train.max_steps 2 "
    "--accelerator cpu --compile false --kernel torch --logger_name none --data.built_in true"
)
LAYOUTS = (
    "--strategy ddp",
    "--strategy fsdp --optim.name omuon",
    "--strategy fsdp --train.activation_checkpointing",
    "--tensor_parallel 2",
    "--pipeline_parallel 2",
    "--pipeline_parallel 2 --pipeline_schedule interleaved --train.tie_embeddings",
)
TRAIN = "import sys, optimist; from optimist.config.parse import parse; optimist.pretrain(parse(sys.argv[1:]))"
LARGE = (
    "--model_name pythia-160m --model_config.vocab_size 2048 --model_config.padded_vocab_size 2048 --optim.name adamw "
    "--train.max_seq_length 8 --train.global_batch_size 4 --eval.max_samples 4 --strategy fsdp --accelerator cpu "
    "--eval.max_new_tokens 0 --compile false --logger_name none --resume auto --data.built_in true"
)
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


class MallocInfo(ctypes.Structure):
    _fields_ = tuple((f"field{index}", ctypes.c_size_t) for index in range(10))


def allocated_bytes() -> int:
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    return (info := mallinfo()).field4 + info.field7  # mapped, and in use on the heap


def real_peak(flags: str, folder: Path) -> int:
    """The largest of any rank, above what the process had before the model."""
    args, samples, done = parse([*f"{MODEL} {flags}".split(), "--out_dir", str(folder)]), [], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(allocated_bytes())

    with console.muted(), optimist.start_run(args, "pretrain") as run:
        model, data = load_model_and_data(run.args, None)
        gc.collect()
        before = allocated_bytes()
        threading.Thread(target=sample, daemon=True).start()
        trainer = optimist.Trainer(run, model, data)
        for _ in range(2):
            trainer.train_step()
        done.set()
        return max(all_gather(run.fabric, max(samples) - before))


def compare(folder: Path, more: list[str]) -> list[tuple[str, float, float]]:
    """Each layout's simulated and real peak, in bytes."""
    subprocess.run(
        [*TORCHRUN, "--nproc-per-node=2", __file__, "--worker", folder, *more], check=True, capture_output=True
    )
    plans = (optimist.plan(parse([*f"{MODEL} {flags} --devices 2".split(), *more]), simulate=True) for flags in LAYOUTS)
    simulated = (plan.figures["simulated_memory_gb"] * 1e9 for plan in plans)
    return list(zip(LAYOUTS, simulated, json.loads((folder / "peaks.json").read_text()), strict=True))


def print_resident_memory(folder: Path) -> None:
    # So that freed tensors go back to the system. glibc's heap would fragment, and grow by more than the shards save.
    variables = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    for ranks in (1, 2, 4):
        peaks = []
        for steps in (1, 2):
            command = [*TORCHRUN, f"--nproc-per-node={ranks}", "--no-python", sys.executable, "-c", TRAIN]
            command += LARGE.split()
            command += [f"--train.max_steps={steps}", f"--out_dir={folder / str(ranks)}"]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL, env=variables).pid, 0)
            if status:
                raise SystemExit("the run failed")
            peaks.append(usage.ru_maxrss / 1e3)
        print(f"{ranks} ranks: {peaks[0]:,.0f} MB in a new run, and {peaks[1]:,.0f} MB in a resumed one", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--resident", action="store_true")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options, more = parser.parse_known_args()
    if folder := options.worker:
        real_peak("--pipeline_parallel 2 --model_config.n_layer 2", folder / "warmup")  # for imports and caches
        peaks = [real_peak(" ".join([flags, *more]), folder / str(index)) for index, flags in enumerate(LAYOUTS)]
        if os.environ["RANK"] == "0":
            (folder / "peaks.json").write_text(json.dumps(peaks))
        return
    with tempfile.TemporaryDirectory() as name:
        if options.resident:
            return print_resident_memory(Path(name))
        for flags, simulated, real in compare(Path(name), more):
            print(
                f"{flags:<80}simulated {simulated / 1e6:.1f} MB, real {real / 1e6:.1f} MB, {simulated / real - 1:+.1%}"
            )


if __name__ == "__main__":
    main()
