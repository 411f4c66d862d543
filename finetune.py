"""The finetuning recipe: from a checkpoint and examples to a model or an adapter. `--help` lists its arguments."""

if __name__ == "__main__":
    # Before the imports below, which take seconds: help and argument errors should not wait for torch.
    from optimist.train.command import start_script

    run_command = start_script("finetune")

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from args import FinetuneArgs, UsageError
from optimist import console, hub
from optimist.callbacks.base import Callback
from optimist.causal_lm import CausalLM
from optimist.config.validate import validate_args
from optimist.data.corpus import find_tokenizer
from optimist.data.examples.dataset import PREVIEW_CHARACTERS, ExampleData, ExampleLoader, load_example_data
from optimist.data.examples.templates import load_styles
from optimist.data.in_memory import UserData, is_tokenized, tokenized_data
from optimist.data.sources import rank_data
from optimist.data.training_data import TrainingData
from optimist.distributed.strategy import Strategy
from optimist.distributed.topology import find_topology
from optimist.model.generation import continue_ids
from optimist.model.loading import find_starting_checkpoint, open_weights
from optimist.model.lora import Adapter, add_adapters, method_identity
from optimist.model.native.config import inherited_source_config, make_config, requested_fields, sequence_length
from optimist.model.native.gpt import GPT
from optimist.model.native.tensor_parallel import check_splits
from optimist.model.state_dict import WeightSource
from optimist.model.weights import empty_model
from optimist.protocols import Objective, Outcome
from optimist.train import deprecated, summary
from optimist.train.build import start_run
from optimist.train.checks import check_own_model
from optimist.train.trainer import Trainer


def finetune(
    args: FinetuneArgs,
    *,
    callbacks: Sequence[Callback] = (),
    model: CausalLM | None = None,
    dataset: UserData | None = None,
    val_dataset: UserData | None = None,
    objective: Objective | None = None,
    strategy: type[Strategy] | None = None,
) -> Outcome:
    """Finetunes a model on examples, in full or with an adapter. It takes the same keywords as `pretrain`.

    Rows in `dataset` have the columns that a file's would. With `model`, the tokenizer is `tokenizer_dir`.
    """
    needs_python = any([model, objective, strategy, callbacks, dataset is not None, val_dataset is not None])

    # One process per device starts here. From now on, every rank runs every line.
    with start_run(args, "finetune", strategy) as run:
        with run.loading(dataset, val_dataset) as args:
            if model is None:
                model, data = load_model_and_data(args, run.checkpoint, dataset, val_dataset)
            else:
                data = load_data(args, check_own_model(args, model), run.checkpoint, dataset, val_dataset)

        # The trainer loads the weights, quantizing them if asked, and restores the state of a resumed run.
        trainer = Trainer(run, model, data, objective, callbacks, method_identity(args, model))
        outcome = trainer.fit()

        if outcome.stopped_by:
            summary.print_how_to_resume(args, outcome, "finetune", needs_python)
        elif run.fabric.is_global_zero:
            with run.fabric.autocast():  # frozen matrices may be in 16 bits
                report(trainer, outcome)
    return outcome


def load_model_and_data(
    args: FinetuneArgs, resumed: Path | None, dataset: UserData | None = None, val_dataset: UserData | None = None
) -> tuple[GPT, TrainingData]:
    # An adapter's checkpoints do not hold the frozen weights, so a resumed LoRA run reads its base again.
    base = resumed if resumed and not args.lora.r else find_base(args)
    config = make_config(requested_fields(args, resumed or base))
    if args.lora.r and args.lora.head:
        config.tie_embeddings = False  # once the adapter is merged, the head differs from the embedding
    check_splits(config, args.tensor_parallel)

    length = sequence_length(config, args.train.max_seq_length)
    data = load_data(args, length, resumed or base, dataset, val_dataset)

    # The model is built on the meta device, for the longest example. The trainer reads its weights one at a time.
    weights = open_weights(base)
    model = empty_model(config, data.max_seq_length, WeightSource(weights, quantize=args.quantize))
    model.source_config = inherited_source_config(config, base)
    if args.lora.r:
        add_adapters(model, args.lora)  # freezes everything else
        base_name = hub.absolute_name(args.checkpoint_dir or "")
        model.adapter = Adapter(args.lora, args.quantize, base_name, weights.fingerprint())
    return model, data


def find_base(args: FinetuneArgs) -> Path:
    if (base := find_starting_checkpoint(args, "checkpoint_dir")) is None:
        raise UsageError("finetune needs a model: give --checkpoint_dir.", "checkpoint_dir")
    return base


def load_data(args: FinetuneArgs, length: int, checkpoint: Path | None, dataset: Any, val_dataset: Any) -> TrainingData:
    if is_tokenized(dataset):
        return tokenized_data(args, dataset, val_dataset, find_tokenizer(args, checkpoint), length)
    return load_examples(args, length, checkpoint).training_data(args.train.goldfish_k)


def load_examples(args: FinetuneArgs, length: int, checkpoint: Path | None) -> ExampleData:
    """Each example is rendered in the model's prompt style and tokenized. By default only its replies are targets."""
    if (tokenizer := find_tokenizer(args, checkpoint)) is None:
        raise UsageError(f"{checkpoint or 'the model'} has no tokenizer.json. Name a tokenizer with --tokenizer_dir.")
    styles = load_styles(checkpoint) if checkpoint else {}
    return load_example_data(ExampleLoader(args.data, tokenizer, length, styles), args.eval.part)


def preview(args: FinetuneArgs, count: int = 3) -> str:
    """The first samples as the model will see them, with their targets between ⟦ and ⟧."""
    args = validate_args(args, "finetune")
    if args.has_data_per_rank():  # rank 0's
        topology = find_topology(args)
        args = dataclasses.replace(args, data=rank_data(args.data, 0, topology.ranks, topology.devices))
    base = find_base(args)
    length = sequence_length(make_config(requested_fields(args, base)), args.train.max_seq_length)
    return load_examples(args, length, base).preview(count)


def report(trainer: Trainer, outcome: Outcome) -> None:
    args, model, data = trainer.args, trainer.model, trainer.data
    summary.print_results(outcome)
    if not (isinstance(model, GPT) and (tokenizer := data.tokenizer)):
        return summary.print_files(outcome, "the model", [])
    prompt = list(data.sample_prompt)
    if args.eval.max_new_tokens and prompt and not trainer.strategy.shards:  # a sharded model needs all its ranks
        stop_id = tokenizer.eos_id if data.sample_stop_id is None else data.sample_stop_id
        options = dict(eos_id=stop_id, vocab_size=tokenizer.vocab_size, temperature=0)
        reply = continue_ids(model, prompt, args.eval.max_new_tokens, **options)
        sample = f"…{tokenizer.decode(prompt)[-PREVIEW_CHARACTERS:]}⟦{tokenizer.decode(reply)}⟧"
        console.say(f"\nA sample, with the model's reply between ⟦ and ⟧:\n{console.quoted(sample)}")
    commands = ["generate {} --prompt 'A question'", "export {} exported/"]
    summary.print_files(outcome, "the adapter" if model.adapter else "the model", commands)


build_task = deprecated.task_builder(load_model_and_data)

if __name__ == "__main__":
    raise SystemExit(run_command(finetune, preview))
