"""Time and peak memory of `optimist prepare` on one large text file, at two sizes."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from optimist.data.sources import standard_library
from optimist.data.tokenizer import train_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="UTF-8 text to repeat. By default Python's standard library")
    parser.add_argument("--tokenizer", help="a folder or Hugging Face name. By default one trained on the spot")
    parser.add_argument("--megabytes", type=int, nargs=2, default=[40, 400])
    options = parser.parse_args()
    paths = [options.text] if options.text else [source.path for source in standard_library()]
    text = b"".join(path.read_bytes() for path in paths)

    results = []
    with tempfile.TemporaryDirectory() as folder:
        if options.tokenizer is None:
            train_tokenizer(standard_library(), 8192, Path(folder)).save(Path(folder))
        for megabytes in options.megabytes:
            corpus = Path(folder, f"{megabytes}.txt")
            with corpus.open("wb") as file:
                while (missing := megabytes * 10**6 - file.tell()) > 4:
                    file.write(text[:missing].decode(errors="ignore").encode())
            flags = ["--data.path", corpus, "--data.cache_dir", folder, "--tokenizer_dir", options.tokenizer or folder]
            started = time.perf_counter()
            process = subprocess.Popen([sys.executable, "-m", "optimist", "prepare", *flags], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit("optimist prepare failed")
            seconds, peak_mb = (
                time.perf_counter() - started,
                usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3),
            )
            results.append((seconds / megabytes, peak_mb))
            print(f"{megabytes:5} MB {seconds:7.1f} s {megabytes / seconds:5.1f} MB/s {peak_mb:6.0f} MB at the peak")
    print(f"time per MB {results[1][0] / results[0][0]:.2f}x, peak memory {results[1][1] / results[0][1]:.2f}x")


if __name__ == "__main__":
    main()
