"""DPO beside TRL's DPOTrainer, in turns, on SmolLM2-135M-Instruct in fp32.

    python scripts/benchmarks/dpo.py medquad.jsonl --global-batch 8 --micro-batch 4 --peer-micro-batch 1

The file has questions and answers. A pair's rejected reply is another question's answer. Both trainers get the same
pairs in the same order, with LoRA of rank 8 on the query and value projections, and neither recomputes activations.
"""

import argparse
import json
from pathlib import Path

import runner

MODEL, LENGTH, LEARNING_RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, 1e-5
REPLY_CHARACTERS = 400


def pairs(options: argparse.Namespace) -> list[dict]:
    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    rows = [
        (row.get("question") or row["instruction"], (row.get("answer") or row["output"])[:REPLY_CHARACTERS])
        for row in rows
    ]
    return [
        {
            "prompt": [{"role": "user", "content": question}],
            "chosen": [{"role": "assistant", "content": answer}],
            "rejected": [{"role": "assistant", "content": other}],
        }
        for (question, answer), (_, other) in zip(rows[:256], rows[::-1], strict=False)
    ]


def run_trl(take_turn: runner.Turns, options: argparse.Namespace, folder: Path) -> None:
    import datasets
    import peft
    import transformers
    import trl

    class TakeTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            for _ in range(options.global_batch // options.micro_batch):
                take_turn()

    config = trl.DPOConfig(
        str(folder),
        per_device_train_batch_size=options.peer_micro_batch,
        gradient_accumulation_steps=options.global_batch // options.peer_micro_batch,
        train_sampling_strategy="sequential",
        model_init_kwargs={"dtype": "float32"},
        **dict(max_length=LENGTH, learning_rate=LEARNING_RATE, use_cpu=True, bf16=False, gradient_checkpointing=False),
        **dict(report_to=[], save_strategy="no", disable_tqdm=True),
    )
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    dataset = datasets.Dataset.from_list(pairs(options))
    trl.DPOTrainer(MODEL, args=config, train_dataset=dataset, peft_config=lora, callbacks=[TakeTurns()]).train()


def run_optimist(take_turn: runner.Turns, options: argparse.Namespace, folder: Path) -> None:
    import optimist

    optimist.keep_freed_memory()
    overrides = {
        **{"checkpoint_dir": MODEL, "out_dir": folder / "run", "objective.name": "dpo", "logger_name": "none"},
        **{"lora.r": 8, "optim.learning_rate": LEARNING_RATE, "data.split": "1,0", "data.shuffle": False},
        **{"train.global_batch_size": options.global_batch, "train.micro_batch_size": options.micro_batch},
        **{"train.max_seq_length": LENGTH, "train.epochs": 3, "train.stall_timeout": None},
    }
    args = optimist.load_config("finetune", overrides=overrides)
    optimist.finetune(args, dataset=pairs(options), callbacks=[take_turn.as_callback()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.set_defaults(steps=1, peer_micro_batch=1)
    runner.compare(run_trl, run_optimist, runner.parse(parser), "pairs_per_s", peer_name="trl")
