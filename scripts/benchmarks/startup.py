"""How long a user waits: for help, for an argument error, and for the default run's first step with cold caches."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

OPTIMIST = [sys.executable, "-m", "optimist"]
QUICK = {
    "pretrain --help": 0,
    "pretrain --train.max_step 5": 2,
    "pretrain --train.max_steps 1.5": 2,
    "pretrain --optim.hint_method 21": 2,
    "pretrain --data.path missing.txt": 2,
}


def seconds_to_exit(command: str, status: int) -> float:
    started = time.perf_counter()
    result = subprocess.run([*OPTIMIST, *command.split()], capture_output=True, text=True)
    if result.returncode != status:
        raise SystemExit(f"`{command}` exited {result.returncode}: {result.stderr}")
    return time.perf_counter() - started


def seconds_to_first_step() -> float:
    with tempfile.TemporaryDirectory() as folder:
        cold = {name: f"{folder}/{name}" for name in ("OPTIMIST_CACHE", "TORCHINDUCTOR_CACHE_DIR", "MPLCONFIGDIR")}
        started = time.perf_counter()
        options = dict(cwd=folder, env=os.environ | cold, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        with subprocess.Popen([*OPTIMIST, "pretrain"], **options) as run:
            reached = any(line.startswith("step 1/") for line in run.stdout)
            seconds = time.perf_counter() - started
            run.kill()
    if not reached:
        raise SystemExit("the default run ended before its first step")
    return seconds


def main() -> None:
    for command, status in QUICK.items():
        print(f"{command:<36}{statistics.median(seconds_to_exit(command, status) for _ in range(5)):6.2f} s")
    print(f"{'first step of the default run':<36}{seconds_to_first_step():6.2f} s")


if __name__ == "__main__":
    main()
