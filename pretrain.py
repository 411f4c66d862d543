"""The pretraining recipe: text to a model. `python pretrain.py --help` lists its arguments."""

if __name__ == "__main__":
    # Before the imports below, which take seconds: help and argument errors should not wait for torch.
    import sys

    from optimist.cli.main import main

    sys.exit(main(["pretrain", *sys.argv[1:]]))

import time
from pathlib import Path

from args import PretrainArgs
from optimist import console, files
from optimist.checkpoint.resume import claimed_folder
from optimist.checkpoint.run_dir import RunDirectory
from optimist.data.corpus import Corpus, load_corpus
from optimist.distributed.collectives import sync_errors
from optimist.distributed.federated import with_own_data
from optimist.distributed.launch import launched
from optimist.engine import ending
from optimist.engine.resuming import run_identity
from optimist.engine.task import Outcome, Task
from optimist.model.generation import continue_ids
from optimist.model.loading import find_checkpoint, open_weights
from optimist.model.native.config import make_config, requested_fields, sequence_length, source_for, stated_vocab_size
from optimist.model.native.gpt import GPT
from optimist.model.native.tensor_parallel import check_splits
from optimist.model.weights import WeightSource, empty_model
from optimist.train.trainer import Loop

PROMPT_TOKENS = 16


def pretrain(args: PretrainArgs) -> Outcome:
    """Runs to the end, or until a signal or `max_time` stops it. Raises `UsageError` and `RunError`."""
    started = time.monotonic()
    with launched(args) as fabric, claimed_folder(fabric, args, "pretrain") as folder:
        with sync_errors(fabric):
            model, corpus, task = build_task(with_own_data(args, fabric), folder)
        outcome = Loop(fabric, args, folder, task).run(started)
        if fabric.is_global_zero:
            report(args, outcome, model, corpus)
    return outcome


def initial_checkpoint(args: PretrainArgs) -> Path | None:
    if args.initial_checkpoint_dir is None:
        return None
    cache = files.cache_root(args.data.cache_dir)
    return find_checkpoint(args.initial_checkpoint_dir, "initial_checkpoint_dir", cache, args.model_name)


def build_task(args: PretrainArgs, folder: RunDirectory) -> tuple[GPT, Corpus, Task]:
    weights = folder.checkpoint.folder if folder.checkpoint else initial_checkpoint(args)
    fields = requested_fields(args, weights)
    length = sequence_length(make_config(fields), args.train.max_seq_length)
    check_splits(make_config(fields), args.tensor_parallel)

    corpus = load_corpus(args, stated_vocab_size(fields), weights)
    config = make_config(fields, corpus.tokenizer.vocab_size)
    corpus.check_ids_fit(config.padded_vocab_size)
    parts = {**corpus.identity(), "model": config.architecture(), "train.max_seq_length": length}
    source = source_for(config, weights)

    def save_definition(checkpoint_folder: Path) -> None:
        config.save(checkpoint_folder, source)
        corpus.tokenizer.save(checkpoint_folder)

    model, used = empty_model(config, length), corpus.tokenizer.vocab_size
    task = Task.of(
        model,
        WeightSource(args.seed, open_weights(weights) if weights else None),
        args,
        train=corpus.training_samples(length, args.train.goldfish_k),
        validation=corpus.validation_samples(length),
        identity=run_identity(args, folder, "pretrain", parts),
        description={
            "Model": f"{model.description()}, a vocabulary of {config.vocab_size:,}"
            + f", of which the tokenizer uses only {used:,}" * (used < 0.9 * config.vocab_size),
            "Data": corpus.description,
        },
        save_definition=save_definition,
    )
    return model, corpus, task


def report(args: PretrainArgs, outcome: Outcome, model: GPT, corpus: Corpus) -> None:
    if outcome.stopped_by:
        return ending.say_how_to_go_on(args, outcome, "pretrain")
    ending.say_results(outcome)
    if args.eval.max_new_tokens and type(model) is GPT:  # a sharded model, of another type, needs all its ranks
        tokenizer = corpus.tokenizer
        prompt = [*corpus.validation.values(), *corpus.train.values()][0][:PROMPT_TOKENS].tolist()
        options = dict(eos_id=tokenizer.eos_id, vocab_size=tokenizer.vocab_size, seed=args.seed)
        sample = tokenizer.decode(prompt + continue_ids(model, prompt, args.eval.max_new_tokens, **options))
        console.say(f"\nA sample, continuing the first {len(prompt)} tokens of the text:\n{console.quoted(sample)}")
    ending.say_where(outcome, "the model", "generate {} --prompt 'Some text'")
