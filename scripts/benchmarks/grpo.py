"""GRPO beside TRL's GRPOTrainer, in turns, on SmolLM2-135M-Instruct in fp32.

    python scripts/benchmarks/grpo.py medquad.jsonl --global-batch 4 --micro-batch 1 --peer-completions 2

A prompt has about 100 tokens and 8 completions of up to 64, all of which both trainers learn from, with LoRA of rank 8
on every matrix in the blocks. Optimist's batch sizes count prompts, and TRL's micro-batch counts completions.
"""

import argparse
import json
import random
from pathlib import Path

import runner

MODEL, LEARNING_RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 1e-5
GROUP, NEW_TOKENS, PROMPT_CHARACTERS = 8, 64, 290


def prompts(options: argparse.Namespace) -> list[dict]:
    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    texts = [text for row in rows if len(text := row.get("answer") or row["output"]) >= PROMPT_CHARACTERS]
    return [{"prompt": [{"role": "user", "content": f"Explain: {text[:PROMPT_CHARACTERS]}"}]} for text in texts[:128]]


def noise(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Every group has a signal, so that Optimist skips none."""
    return [random.Random(str(ids)).random() for ids in completion_ids]


def run_trl(take_turn: runner.Turns, options: argparse.Namespace, folder: Path) -> None:
    import datasets
    import peft
    import transformers
    import trl

    class TakeTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            for _ in range(options.global_batch // options.micro_batch):
                take_turn()

    config = trl.GRPOConfig(
        str(folder),
        per_device_train_batch_size=options.peer_completions,
        gradient_accumulation_steps=options.global_batch * GROUP // options.peer_completions,
        model_init_kwargs={"dtype": "float32"},
        **dict(num_generations=GROUP, max_completion_length=NEW_TOKENS, shuffle_dataset=False),
        **dict(learning_rate=LEARNING_RATE, use_cpu=True, bf16=False, gradient_checkpointing=False),
        **dict(report_to=[], save_strategy="no", disable_tqdm=True),
    )
    lora = peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    dataset = datasets.Dataset.from_list(prompts(options))
    trl.GRPOTrainer(MODEL, noise, config, dataset, peft_config=lora, callbacks=[TakeTurns()]).train()


def run_optimist(take_turn: runner.Turns, options: argparse.Namespace, folder: Path) -> None:
    import optimist

    optimist.keep_freed_memory()
    objective = {"name": "grpo", "rewards": f"{__file__}:noise", "mask_truncated": False}
    overrides = {
        "objective": objective | {"group_size": GROUP, "max_new_tokens": NEW_TOKENS},
        **{"checkpoint_dir": MODEL, "out_dir": folder / "run", "logger_name": "none", "train.stall_timeout": None},
        **{"lora.r": 8, "optim.learning_rate": LEARNING_RATE, "data.split": "1,0", "data.shuffle": False},
        **{"train.global_batch_size": options.global_batch, "train.micro_batch_size": options.micro_batch},
    }
    args = optimist.load_config("finetune", overrides=overrides)
    optimist.finetune(args, dataset=prompts(options), callbacks=[take_turn.as_callback()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer-completions", type=int, default=2, help="TRL's micro-batch")
    parser.set_defaults(steps=1)
    runner.compare(run_trl, run_optimist, runner.parse(parser), "completions_per_s", GROUP, peer_name="trl")
