"""The pretraining recipe: text to a model. `python pretrain.py --help` lists its arguments."""

if __name__ == "__main__":
    # Before the imports below, which take seconds: help and argument errors should not wait for torch.
    import sys

    from optimist.cli.main import main

    sys.exit(main(["pretrain", *sys.argv[1:]]))

import math
import shlex
import time
from functools import partial
from pathlib import Path

from args import PretrainArgs, UsageError
from optimist import console, files
from optimist.data.corpus import Corpus, load_corpus
from optimist.engine.folder import FINAL, RunFolder, claimed_folder
from optimist.engine.launch import launched, together
from optimist.engine.layout import find_layout
from optimist.engine.loop import Loop
from optimist.engine.resuming import check_same
from optimist.engine.task import Outcome, Task
from optimist.model.config import make_config, requested_fields, sequence_length, stated_vocab_size
from optimist.model.footprint import footprint
from optimist.model.gpt import GPT
from optimist.model.sampling import continue_ids
from optimist.model.tensor_parallel import obstacles, split_model
from optimist.model.weights import WEIGHTS_FILE, allocate, empty_model, find_checkpoint, initial_weights, materialize

PROMPT_TOKENS = 16


def pretrain(args: PretrainArgs) -> Outcome:
    """Runs to the end, or until a signal or `max_time` stops it. Raises `UsageError` and `RunError`."""
    started = time.monotonic()
    with launched(args) as fabric, claimed_folder(fabric, args, "pretrain") as folder:
        with together(fabric):
            model, corpus, task = build_task(args, folder)
        outcome = Loop(fabric, args, folder, task).run(started)
        if fabric.is_global_zero:
            report(args, outcome, model, corpus)
    return outcome


def initial_checkpoint(args: PretrainArgs) -> Path | None:
    if args.initial_checkpoint_dir is None:
        return None
    return find_checkpoint(args.initial_checkpoint_dir, "initial_checkpoint_dir", files.cache_root(args.data.cache_dir))


def build_task(args: PretrainArgs, folder: RunFolder) -> tuple[GPT, Corpus, Task]:
    weights = folder.checkpoint.folder if folder.checkpoint else initial_checkpoint(args)
    fields = requested_fields(args, weights)
    length = sequence_length(make_config(fields), args.train.max_seq_length)
    if problems := obstacles(make_config(fields), args.tensor_parallel):
        raise UsageError(
            f"tensor_parallel {args.tensor_parallel} cannot work: {'; '.join(problems)}.", "tensor_parallel"
        )

    corpus = load_corpus(args, stated_vocab_size(fields), weights)
    config = make_config(fields, corpus.tokenizer.vocab_size)
    corpus.check_ids_fit(config.padded_vocab_size)
    identity = {**corpus.identity(), "model": config.architecture(), "train.max_seq_length": length}
    check_same(folder, identity)

    model = empty_model(config, length)
    model.recomputes_blocks = args.train.activation_checkpointing
    parameters = console.count(sum(param.numel() for param in model.parameters()))

    def save_definition(checkpoint_folder: Path) -> None:
        config.save(checkpoint_folder)
        corpus.tokenizer.save(checkpoint_folder)

    task = Task(
        model=model,
        materialize=partial(materialize, model, args.seed, weights),
        blocks=model.transformer.h,
        split_model=partial(split_model, model),
        allocate=partial(allocate, model),
        initial_weights=partial(initial_weights, model, args.seed, weights),
        footprint=footprint(model, find_layout(args).accelerator),
        parameter_groups=model.parameter_groups,
        compile_model=model.compile_blocks,
        flops_per_token=model.flops_per_token(),
        train=corpus.training_samples(length),
        validation=corpus.validation_samples(length),
        length=length,
        identity=identity,
        description={
            "Model": f"{config.name or 'custom'}: {parameters} parameters, {console.plural(config.n_layer, 'layer')} "
            f"of width {config.n_embd:,}, a vocabulary of {corpus.tokenizer.vocab_size:,}",
            "Data": corpus.description,
        },
        weights_file=WEIGHTS_FILE,
        save_definition=save_definition,
    )
    return model, corpus, task


def report(args: PretrainArgs, outcome: Outcome, model: GPT, corpus: Corpus) -> None:
    out_dir = outcome.out_dir
    if outcome.stopped_by:
        console.say(f"\nStopped by {outcome.stopped_by} after step {outcome.step:,}, and saved. To go on:")
        names = ("devices", "num_nodes", "strategy", "shard_size", "tensor_parallel")
        layout = "".join(
            f" --{name} {getattr(args, name)}" for name in names if getattr(args, name) != getattr(PretrainArgs, name)
        )
        console.say(f"  optimist pretrain --out_dir {shlex.quote(str(out_dir))} --resume true{layout}")
        return
    if outcome.val_loss is not None:
        console.say(
            f"\nValidation loss {outcome.val_loss:.4f} (perplexity {math.exp(min(outcome.val_loss, 700)):,.4g})"
        )
    if args.eval.max_new_tokens and type(model) is GPT:  # a sharded model, of another type, needs all its ranks
        tokenizer = corpus.tokenizer
        prompt = [*corpus.validation.values(), *corpus.train.values()][0][:PROMPT_TOKENS].tolist()
        options = dict(eos_id=tokenizer.eos_id, vocab_size=tokenizer.vocab_size, seed=args.seed)
        sample = tokenizer.decode(prompt + continue_ids(model, prompt, args.eval.max_new_tokens, **options))
        console.say(f"\nA sample, continuing the first {len(prompt)} tokens of the text:")
        console.say("\n".join(f"  | {line}" for line in console.printable(sample).splitlines()))
    console.say(f"\nEverything is in {out_dir}: {FINAL}/ (the model), loss.png, metrics.jsonl and config.yaml. Try:")
    console.say(f"  optimist generate {shlex.quote(str(out_dir / FINAL))} --prompt 'Some text'")
