"""How much of the best learning rate's gain finetuning's defaults give. Run it from the repository root.

    python studies/check_finetuning.py --examples medquad.jsonl --corpus novels/

`--examples` has instructions, and `--corpus` has plain text files, on which a model of 1M parameters is pretrained. The
second data set is made from Python's standard library, and no part of the rule was fitted on it. Finished runs are
kept in `--json`, so the script can be stopped, or run on several cores with other `--models`.
"""

import argparse
import ast
import json
import random
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

import optimist
from optimist.utils import console, files

OWN, PYTHIA, SMOL = "pretrained here", "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M"
TOKENS = {OWN: 300_000, PYTHIA: 100_000, SMOL: 50_000}
METHODS = {"full": {}, "lora": {"lora.r": 8}}
FACTORS = (0.25, 0.5, 2, 4)
OTHER_RATES_FOR_SMOL = {"full": (1e-4, 1e-3), "lora": (2e-3, 6e-3)}  # each run takes several minutes
VALIDATION_ROWS, MAX_CHARACTERS = 48, 1000
QUIET = {"logger_name": "none", "compile": False, "eval.max_new_tokens": 0, "eval.interval": None}


def python_functions() -> Iterator[dict[str, str]]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (doc := ast.get_docstring(node)) and node.body[1:]:
                instruction = f"Write the body of {node.name}({ast.unparse(node.args)}).\n{doc}"
                yield {"instruction": instruction, "output": "\n".join(map(ast.unparse, node.body[1:]))}


def divide(rows) -> tuple[list[dict], list[dict]]:
    short = [row for row in rows if len(row["instruction"] + row.get("input", "") + row["output"]) <= MAX_CHARACTERS]
    distinct = list({row["instruction"]: row for row in short}.values())
    random.Random(0).shuffle(distinct)
    return distinct[VALIDATION_ROWS:], distinct[:VALIDATION_ROWS]


def train(recipe: str, options: dict, **data) -> dict:
    with tempfile.TemporaryDirectory() as folder, console.muted():
        args = optimist.load_config(recipe, overrides=QUIET | options | {"out_dir": folder})
        outcome = getattr(optimist, recipe)(args, **data)
        first = json.loads(Path(folder, "metrics.jsonl").read_text().partition("\n")[0])
        rate = optimist.load_config(recipe, Path(folder, "config.yaml")).optim.learning_rate
    start, end = ({k: v for k, v in row.items() if "val_loss" in k} for row in (first, outcome.validation))
    return {"rate": rate, "steps": outcome.step, "start": start, "end": end}


def stored(path: Path, name: str, recipe: str, options: dict, **data) -> dict:
    def read() -> dict:
        return json.loads(path.read_text()) if path.exists() else {}

    if name not in read():
        result = train(recipe, options, **data)
        with files.locked(path.with_name(f".{path.name}.lock")):
            path.write_text(json.dumps(read() | {name: result}, indent=1, sort_keys=True) + "\n")
    return read()[name]


def finetuning_row(path: Path, model: str, checkpoint: str, name: str, rows: tuple, method: str) -> str:
    def run(label: object, options: dict) -> dict:
        options = {"checkpoint_dir": checkpoint, "train.max_tokens": TOKENS[model], **METHODS[method], **options}
        return stored(
            path, f"{model}, {name}, {method}, {label}", "finetune", options, dataset=rows[0], val_dataset=rows[1]
        )

    default = run("default", {})
    rates = OTHER_RATES_FOR_SMOL[method] if model == SMOL else [default["rate"] * factor for factor in FACTORS]
    others = [run(f"{rate:g}", {"optim.learning_rate": rate, "eval.initial_validation": False}) for rate in rates]
    best = min([default, *others], key=lambda result: result["end"]["val_loss"])
    start, ours, lowest = default["start"]["val_loss"], default["end"]["val_loss"], best["end"]["val_loss"]
    return (
        f"| {model} | {name} | {method} | {default['steps']} | {start:.3f} | {ours:.3f} at {default['rate']:g} | "
        f"{lowest:.3f} at {best['rate']:g} | {(start - ours) / (start - lowest):.0%} |"
    )


def continued_pretraining_rows(path: Path, rows: tuple, old_text: str) -> Iterator[str]:
    """pythia-14m learns the examples as plain text, and its loss on other prose shows what it forgets."""
    with tempfile.TemporaryDirectory() as folder:
        for name, part in zip(("train", "new"), rows, strict=True):
            lines = (json.dumps({"text": f"{row['instruction']}\n{row['output']}"}) + "\n" for row in part)
            Path(folder, f"{name}.jsonl").write_text("".join(lines))
        Path(folder, "old.txt").write_text(old_text)
        base = {"initial_checkpoint_dir": PYTHIA, "data.path": f"{folder}/train.jsonl"}
        base |= {"data.val_path": {"new": f"{folder}/new.jsonl", "old": f"{folder}/old.txt"}}
        base |= {"train": {"max_seq_length": 256, "global_batch_size": 8, "max_steps": 30}}
        arms = {"default": {}, "default with LoRA": {"lora.r": 8}}
        arms |= {f"adamw at {rate:g}": {"optim.learning_rate": rate} for rate in (2e-5, 4.5e-5, 1.8e-4, 3.6e-4)}
        arms |= {f"omuon at {rate:g}": {"optim": {"name": "omuon", "learning_rate": rate}} for rate in (1e-4, 6e-4)}
        for name, options in arms.items():
            result = stored(path, f"{PYTHIA}, continued pretraining, {name}", "pretrain", base | options)
            new, old = (result["end"][key] - result["start"][key] for key in ("val_loss/new", "val_loss/old"))
            yield f"| {name} | {result['rate']:g} | {new:+.3f} | {old:+.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--examples", type=Path, required=True)
    parser.add_argument("--corpus", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=TOKENS, default=list(TOKENS))
    parser.add_argument("--json", type=Path, default=Path("out/studies/finetuning.json"))
    options = parser.parse_args()
    options.json.parent.mkdir(parents=True, exist_ok=True)
    given = divide(map(json.loads, options.examples.read_text().splitlines()))
    own = options.json.with_name("pretrained")
    if OWN in options.models and not (own / "final").exists():
        sizes = {"size": "1M", "train.max_seq_length": 512, "train.max_tokens": 1_500_000}
        overrides = QUIET | sizes | {"data.path": options.corpus, "out_dir": own, "resume": "auto"}
        optimist.pretrain(optimist.load_config("pretrain", overrides=overrides))

    print("| Model | Data | Method | Steps | Start | Default | Best | Share of the best fall |")
    for model in options.models:
        for name, rows in {options.examples.stem: given, "python": divide(python_functions())}.items():
            for method in METHODS:
                print(
                    finetuning_row(options.json, model, str(own) if model == OWN else model, name, rows, method),
                    flush=True,
                )
    if PYTHIA in options.models:
        print("\n| Continued pretraining | Rate | Loss on the new text | On other prose |")
        old_text = min(options.corpus.glob("*.txt")).read_text()[-30_000:]
        print(*continued_pretraining_rows(options.json, given, old_text), sep="\n")


if __name__ == "__main__":
    main()
