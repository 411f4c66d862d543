"""The pretraining recipe: from text to a model. `python pretrain.py --help` lists its arguments."""

if __name__ == "__main__":
    # Before the imports below, which take seconds: help and argument errors should not wait for torch.
    from optimist.train.command import start_script

    run_command = start_script("pretrain")

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from args import PretrainArgs
from optimist.callbacks.base import Callback
from optimist.callbacks.tasks import benchmark_callbacks
from optimist.causal_lm import CausalLM
from optimist.data.in_memory import UserData, is_tokenized, tokenized_data
from optimist.data.pretrain.corpus import find_tokenizer, load_corpus
from optimist.data.training_data import TrainingData
from optimist.distributed.strategy import Strategy
from optimist.distributed.topology import find_topology
from optimist.interfaces import Objective, Outcome
from optimist.model.adapters.lora import method_identity
from optimist.model.decoding import generate
from optimist.model.loading.for_training import request_model
from optimist.model.sampling import Sampling, with_stop_ids
from optimist.objectives.catalog import select_objective
from optimist.train import summary
from optimist.train.checks import check_own_model, check_pipeline, validate_callbacks
from optimist.train.results import print_results
from optimist.train.run import start_run
from optimist.train.sizing import apply_size
from optimist.train.trainer import Trainer
from optimist.utils import console


def pretrain(
    args: PretrainArgs,
    *,
    callbacks: Sequence[Callback] = (),
    model: CausalLM | None = None,
    dataset: UserData | None = None,
    val_dataset: UserData | None = None,
    objective: Objective | None = None,
    strategy: type[Strategy] | None = None,
) -> Outcome:
    """Trains a language model on text, to the end or until it is stopped. Raises `UsageError` and `RunError`.

    Args:
        args: From `load_config`, or built directly.
        callbacks: Your own, which run after the built-in ones.
        model: Your own, in place of the one that `args` describes.
        dataset: In place of `data.path`: strings or rows, a `TokenSource`, or a `Dataset`.
        val_dataset: In place of `data.val_path`, and of the same kind as `dataset`.
        objective: In place of the cross-entropy.
        strategy: A subclass of `Strategy`, in place of the option of that name.
    """
    needs_python = any([model, objective, strategy, callbacks, dataset is not None, val_dataset is not None])
    is_built_here = model is None

    # One process per device starts here. From now on, every rank runs every line.
    with start_run(args, "pretrain", strategy) as run:
        with run.loading(dataset, val_dataset) as args:
            if model is None:
                run, args = apply_size(
                    run, args, partial(load_data, checkpoint=None, dataset=dataset, val_dataset=val_dataset)
                )
                model, data = load_model_and_data(args, run.checkpoint, dataset, val_dataset)
            else:
                length = check_own_model(args, model)
                data = load_data(args, length, model.vocab_size, run.checkpoint, dataset, val_dataset)
            objective, reports = select_objective(args, model, data, objective)
            callbacks = [*reports, *benchmark_callbacks(args, data), *validate_callbacks(callbacks)]

        # The trainer shards the model if it must, fills in its weights, and restores the state of a resumed run.
        trainer = Trainer(run, model, data, objective, callbacks, method_identity(args, model))
        outcome = trainer.fit()

        if outcome.stopped_by:
            summary.print_how_to_resume(args, outcome, "pretrain", needs_python)
        elif run.fabric.is_global_zero:
            with run.fabric.autocast():  # an adapter's frozen matrices may be in 16 bits
                report(trainer, outcome, is_built_here)
    return outcome


def load_model_and_data(
    args: PretrainArgs, resumed: Path | None, dataset: UserData | None = None, val_dataset: UserData | None = None
) -> tuple[CausalLM, TrainingData]:
    # A checkpoint supplies the architecture and the tokenizer where the arguments do not.
    request = request_model(args, resumed)
    request.spec.check_run(args.tensor_parallel, find_topology(args).ranks)  # now: tokenizing may take hours
    check_pipeline(args, request.spec)

    # The data comes before the model: a model that states no vocabulary takes the size of the data's.
    vocab_size = request.spec.vocab_size
    data = load_data(args, request.length, vocab_size, request.tokenizer_folder, dataset, val_dataset)

    # On the meta device the model takes no memory, so one that fits on no single device can be built too.
    return request.build(request.length, data.needed_vocabulary(vocab_size), data.new_tokens()), data


def load_data(
    args: PretrainArgs, length: int, vocab_size: int | None, checkpoint: Path | None, dataset: Any, val_dataset: Any
) -> TrainingData:
    if is_tokenized(dataset):
        return tokenized_data(args, dataset, val_dataset, find_tokenizer(args, checkpoint), length)
    # The documents are tokenized once, joined with end-of-text tokens, and cut into samples of equal length.
    return load_corpus(args, vocab_size, checkpoint).training_data(length, args.train.goldfish_k)


def report(trainer: Trainer, outcome: Outcome, can_be_loaded: bool) -> None:
    args, model, data = trainer.args, trainer.model, trainer.data
    tokenizer = data.tokenizer
    print_results(trainer, outcome)
    if not (tokenizer and can_be_loaded):
        summary.print_files(outcome, "the model", [])
        return
    prompt = list(data.sample_prompt)[: max(1, model.context_length() // 2)]
    if args.eval.max_new_tokens and prompt and not trainer.strategy.shards:  # a sharded model needs all its ranks
        stop_ids = with_stop_ids(model.generation_settings(), [tokenizer.eos_id])["eos_token_id"]
        sampling = Sampling(tuple(stop_ids))
        new = generate(
            model, prompt, args.eval.max_new_tokens, sampling, vocab_size=tokenizer.vocab_size, seed=args.seed
        )
        sample = tokenizer.decode(prompt + new)
        console.say(f"\nA sample, continuing the first {len(prompt)} tokens of the text:\n{console.quoted(sample)}")
    summary.print_files(
        outcome, "the adapter" if args.lora.r else "the model", ["generate {} --prompt 'Some text'"], args
    )


if __name__ == "__main__":
    raise SystemExit(run_command(pretrain))
