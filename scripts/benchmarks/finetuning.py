"""Examples per second and peak memory of Optimist's LoRA finetuning beside litgpt's.

Both take the same Alpaca examples in the same order, with the loss on the replies, litgpt's default adapter (rank 8
on queries and values, dropout 0.05) and AdamW. They take turns, a step at a time.
"""

import argparse
import json
from pathlib import Path

from runner import Turns, compare, parse

ADAPTER = {"r": 8, "alpha": 16, "dropout": 0.05, "query": True, "value": True}


def examples(options: argparse.Namespace) -> list[dict]:
    """Taken evenly from all of the file."""
    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    count = options.global_batch * options.steps * (options.turns + 3)
    return [rows[index * len(rows) // count] for index in range(count)]


def run_litgpt(turns: Turns, options: argparse.Namespace, folder: Path) -> None:
    import lightning
    from litgpt.args import EvalArgs, TrainArgs
    from litgpt.data import DataModule, SFTDataset, get_sft_collate_fn
    from litgpt.finetune import lora
    from torch.utils.data import DataLoader

    pad = get_sft_collate_fn(options.length)

    def collate(rows: list[dict]) -> dict:
        turns()
        return pad(rows)

    class Examples(DataModule):
        def connect(self, tokenizer: object, **_: object) -> None:
            self.rows = SFTDataset(examples(options), tokenizer, "alpaca", options.length, mask_prompt=True)

        def train_dataloader(self) -> DataLoader:
            return DataLoader(self.rows, options.micro_batch, collate_fn=collate)

        def val_dataloader(self) -> DataLoader:
            return DataLoader(self.rows, 1, collate_fn=pad)

    base, adapter = options.converted, {f"lora_{name}": value for name, value in ADAPTER.items()}
    logger = lightning.fabric.loggers.TensorBoardLogger(folder)
    fabric = lightning.Fabric(devices=1, precision=options.precision, loggers=[logger])
    train = TrainArgs(
        global_batch_size=options.global_batch,
        micro_batch_size=options.micro_batch,
        max_seq_length=options.length,
        epochs=1,
        lr_warmup_steps=1,
        save_interval=None,
    )
    config = lora.Config.from_file(base / "model_config.yaml", **adapter)
    lora.main(fabric, 1, 42, config, Examples(), base, folder, train, EvalArgs(10**9, max_new_tokens=1), "AdamW")


def run_optimist(turns: Turns, options: argparse.Namespace, folder: Path) -> None:
    import optimist

    optimist.keep_freed_memory()  # as the command does
    overrides = {
        "checkpoint_dir": options.converted,
        "devices": 1,
        "precision": options.precision,
        "out_dir": folder / "run",
        "data.cache_dir": folder,
        "data.split": "1,0",
        "data.shuffle": False,
        "data.prompt_style": "alpaca",
        "train.global_batch_size": options.global_batch,
        "train.micro_batch_size": options.micro_batch,
        "train.max_seq_length": options.length,
        **{f"lora.{name}": value for name, value in ADAPTER.items()},
    }
    args = optimist.load_config("finetune", overrides=overrides)
    optimist.finetune(args, dataset=examples(options), callbacks=[turns.as_callback()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, help="JSONL with instruction, input and output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="one that litgpt knows")
    parser.add_argument("--length", type=int, default=512, help="the most tokens of an example")
    parser.set_defaults(steps=1)
    options = parse(parser)

    from optimist.model.loading.backends import LoadOptions
    from optimist.model.loading.checkpoints import find_model

    options.converted = find_model(options.model, "model", LoadOptions())
    compare(run_litgpt, run_optimist, options, "examples_per_s")


if __name__ == "__main__":
    main()
