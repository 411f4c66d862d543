"""The peak resident memory of `optimist export`, check included, for random bf16 Llamas that differ only in depth.

The deeper one has 1B parameters. It needs 15 GB of disk.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SIZES = dict(hidden_size=1536, intermediate_size=5120, num_attention_heads=12, num_key_value_heads=4, vocab_size=32000)
EXPORTS = {"transformers": "model", "gguf": "model", "litgpt": "model", "peft": "run", "transformers, merged": "run"}


def build(folder: Path, layers: int) -> int:
    """Writes the model, and a run of one step with LoRA on it. Returns its number of parameters."""
    import torch
    import transformers

    sys.path.append(str(Path(__file__).parent.parent))
    from tiny_models import write_tokenizer

    transformers.logging.disable_progress_bar()
    config = transformers.LlamaConfig(num_hidden_layers=layers, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "model")
    parameters = model.num_parameters()
    del model
    write_tokenizer(folder / "model")
    (folder / "rows.jsonl").write_text('{"prompt": "One, ", "completion": "two."}\n')
    flags = "--data.split 1,0 --lora.r 8 --train.max_steps 1 --eval.max_new_tokens 0 --logger_name none"
    words = ["finetune", "model", "--data.path", "rows.jsonl", "--out_dir", "run", *flags.split()]
    subprocess.run([sys.executable, "-m", "optimist", *words], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return parameters


def measure(*words: str | Path) -> str:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "optimist", "export", *words], stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status or "logit gap" not in output:
        sys.exit(output)
    return f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB, {time.perf_counter() - started:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 32])
    for layers in parser.parse_args().layers:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            os.environ["OPTIMIST_CACHE"] = str(folder / "cache")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(f"{layers} layers, {pool.submit(build, folder, layers).result() / 1e6:,.0f}M parameters")
            shutil.rmtree(folder / "cache")  # so that the first export converts the model too
            for title, source in EXPORTS.items():
                form = title.partition(",")[0]
                target = folder / "out" / ("model.gguf" if form == "gguf" else "model")
                print(f"  {title}: {measure(folder / source, target, '--format', form)}", flush=True)
                shutil.rmtree(folder / "out")


if __name__ == "__main__":
    main()
