"""The finetuning recipe: a checkpoint and examples to a model or an adapter. `--help` lists its arguments."""

if __name__ == "__main__":
    # Before the imports below, which take seconds: help and argument errors should not wait for torch.
    import sys

    from optimist.cli.main import main

    sys.exit(main(["finetune", *sys.argv[1:]]))

import dataclasses
import time
from pathlib import Path

from args import FinetuneArgs, UsageError
from optimist import console, files, hub
from optimist.checkpoint.resume import claimed_folder
from optimist.checkpoint.run_dir import RunDirectory
from optimist.data.examples.dataset import ExampleData, ExampleLoader, largest_id, load_example_data, preview
from optimist.data.examples.templates import saved_styles
from optimist.data.tokenizer import Tokenizer
from optimist.distributed.collectives import sync_errors
from optimist.distributed.federated import with_own_data
from optimist.distributed.launch import launched
from optimist.engine import ending
from optimist.engine.resuming import run_identity
from optimist.engine.task import Outcome, Task
from optimist.model.generation import continue_ids
from optimist.model.loading import find_checkpoint, open_file, open_weights
from optimist.model.lora import Adapter, add_adapters
from optimist.model.native.config import Config, make_config, requested_fields, sequence_length, source_for
from optimist.model.native.gpt import GPT
from optimist.model.native.tensor_parallel import check_splits
from optimist.model.state_dict import ADAPTER_WEIGHTS_FILE
from optimist.model.weights import WeightSource, empty_model
from optimist.train.trainer import Loop

PREVIEW_CHARACTERS = 300


def finetune(args: FinetuneArgs) -> Outcome:
    """Runs to the end, or until a signal or `max_time` stops it. Raises `UsageError` and `RunError`."""
    started = time.monotonic()
    with launched(args) as fabric, claimed_folder(fabric, args, "finetune") as folder:
        with sync_errors(fabric):
            model, dataset, task = build_task(with_own_data(args, fabric), folder)
        outcome = Loop(fabric, args, folder, task).run(started)
        if fabric.is_global_zero:
            with fabric.autocast():  # frozen matrices may be in 16 bits
                report(args, outcome, model, dataset)
    return outcome


def base_checkpoint(args: FinetuneArgs) -> Path:
    if args.checkpoint_dir is None:
        raise UsageError("finetune needs a model: give --checkpoint_dir.", "checkpoint_dir")
    return find_checkpoint(
        args.checkpoint_dir, "checkpoint_dir", files.cache_root(args.data.cache_dir), args.model_name
    )


def load_examples(args: FinetuneArgs, checkpoint: Path) -> tuple[Config, ExampleData]:
    config = make_config(requested_fields(args, checkpoint))
    config.tie_embeddings &= not (args.lora.r and args.lora.head)  # merged, the head will differ from the embedding
    check_splits(config, args.tensor_parallel)
    tokenizer = Tokenizer.named(args.tokenizer_dir) if args.tokenizer_dir else Tokenizer(checkpoint)
    loader = ExampleLoader(
        args.data, tokenizer, sequence_length(config, args.train.max_seq_length), saved_styles(checkpoint)
    )
    dataset = load_example_data(loader, args.eval.part)
    tokenizer.check_fits(largest_id(dataset.all_samples()), config.padded_vocab_size)
    return config, dataset


def build_task(args: FinetuneArgs, folder: RunDirectory) -> tuple[GPT, ExampleData, Task]:
    own = folder.checkpoint.folder if folder.checkpoint else None
    base = base_checkpoint(args) if args.lora.r or not own else own  # an adapter's checkpoints do not hold the base
    config, dataset = load_examples(args, own or base)
    tokenizer, weights = dataset.prompter.tokenizer, open_weights(base)
    lora = {name: value for name, value in dataclasses.asdict(args.lora).items() if name != "dropout"}
    parts = {
        "method": {"lora": lora if args.lora.r else None, "quantize": args.quantize},
        "base model": weights.fingerprint() if args.lora.r else None,
        "model": config.architecture(),
        "tokenizer": tokenizer.fingerprint,
        "corpus": dataset.fingerprint(),
    }
    identity, source = run_identity(args, folder, "finetune", parts), source_for(config, base)

    model, origin, adapter = empty_model(config, dataset.longest()), WeightSource(args.seed, weights), None
    if args.lora.r:
        add_adapters(model, args.lora)
        adapter = Adapter(args.lora, args.quantize, hub.absolute_name(args.checkpoint_dir or ""), weights.fingerprint())
        origin = WeightSource(args.seed, weights, open_file(own, ADAPTER_WEIGHTS_FILE) if own else None, args.quantize)

    def save_definition(checkpoint_folder: Path) -> None:
        config.save(checkpoint_folder, source)
        tokenizer.save(checkpoint_folder)
        dataset.prompter.save(checkpoint_folder, dataset.style_by_schema)
        if adapter:
            adapter.save(checkpoint_folder)

    first = preview(dataset.all_samples()[0], tokenizer, PREVIEW_CHARACTERS)
    task = Task.of(
        model,
        origin,
        args,
        train=dataset.training_samples(args.train.goldfish_k),
        validation=dataset.validation_samples(),
        multiple_choice_sets=dataset.multiple_choice_sets(),
        is_packed=True,
        identity=identity,
        description={
            "Model": model.description() + (f", its blocks in {args.quantize}" if args.quantize else ""),
            "Data": dataset.description,
            "Example": f"the first, with its targets between ⟦ and ⟧. --preview shows more.\n{first}",
        },
        save_definition=save_definition,
    )
    return model, dataset, task


def report(args: FinetuneArgs, outcome: Outcome, model: GPT, dataset: ExampleData) -> None:
    if outcome.stopped_by:
        return ending.say_how_to_go_on(args, outcome, "finetune")
    ending.say_results(outcome)
    prompter, tokenizer = dataset.prompter, dataset.prompter.tokenizer
    if args.eval.max_new_tokens and type(model) is GPT:  # a sharded model, of another type, needs all its ranks
        prompt = dataset.sample_prompt()
        options = dict(eos_id=prompter.stop_id, vocab_size=tokenizer.vocab_size, temperature=0)
        reply = continue_ids(model, prompt, args.eval.max_new_tokens, **options)
        sample = f"…{tokenizer.decode(prompt)[-PREVIEW_CHARACTERS:]}⟦{tokenizer.decode(reply)}⟧"
        console.say(f"\nA sample, with the model's reply between ⟦ and ⟧:\n{console.quoted(sample)}")
    what = "the adapter" if args.lora.r else "the model"
    ending.say_where(outcome, what, "generate {} --prompt 'A question'", "export {} exported/")
