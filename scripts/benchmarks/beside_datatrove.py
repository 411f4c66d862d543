"""CPU time to tokenize a JSONL file on one core, beside datatrove's DocumentTokenizer. They take turns.

    python scripts/benchmarks/beside_datatrove.py corpora/dictionary.jsonl --python datatrove-venv/bin/python

Each runs as a whole command, with GPT-2's tokenizer. datatrove does not shuffle.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from optimist.data.tokenizer import Tokenizer

DATATROVE = """
import sys
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

folder, name, tokenizer, target = sys.argv[1:]
step = DocumentTokenizer(target, tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
step.run(JsonlReader(folder, glob_pattern=name).run())
"""


def cpu_seconds(*command: object) -> float:
    variables = os.environ | {"RAYON_NUM_THREADS": "1"}
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, env=variables)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command[0]} failed")
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--python", default=sys.executable, help="one that has datatrove")
    parser.add_argument("--turns", type=int, default=3)
    options, ratios = parser.parse_args(), []
    for _ in range(options.turns):
        with tempfile.TemporaryDirectory() as folder:
            Tokenizer.from_name("openai-community/gpt2").save(Path(folder))
            flags = ["--data.path", options.corpus, "--tokenizer_dir", folder, "--data.cache_dir", folder]
            ours = cpu_seconds(sys.executable, "-m", "optimist", "prepare", *flags)
            words = [options.corpus.resolve().parent, options.corpus.name, f"{folder}/tokenizer.json", f"{folder}/ds"]
            theirs = cpu_seconds(options.python, "-c", DATATROVE, *words)
        ratios.append(theirs / ours)
        print(f"optimist {ours:.1f} s, datatrove {theirs:.1f} s", flush=True)
    print(f"Optimist has {statistics.median(ratios):.2f} times datatrove's speed")


if __name__ == "__main__":
    main()
