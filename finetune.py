"""The finetuning recipe: from a checkpoint and examples to a model or an adapter. `--help` lists its arguments."""

if __name__ == "__main__":
    # Before the imports below, which take seconds: help and argument errors should not wait for torch.
    from optimist.train.command import start_script

    run_command = start_script("finetune")

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from args import FinetuneArgs, UsageError
from optimist.callbacks.base import Callback
from optimist.callbacks.replies import SampleReplies
from optimist.callbacks.tasks import benchmark_callbacks
from optimist.causal_lm import CausalLM
from optimist.config.validate import check_has_data, validate_args
from optimist.data.finetune.dataset import ExampleData, load_example_data
from optimist.data.finetune.encoder import ExampleEncoder
from optimist.data.finetune.loader import ExampleLoader
from optimist.data.finetune.pairs import PairEncoder
from optimist.data.finetune.prompt_sets import load_prompts
from optimist.data.finetune.template_source import with_chat_template
from optimist.data.finetune.templates import PromptSettings
from optimist.data.in_memory import UserData, is_tokenized, tokenized_data
from optimist.data.pretrain.corpus import find_tokenizer
from optimist.data.sampler import Sampler
from optimist.data.sources import rank_data
from optimist.data.tokenizer import Tokenizer
from optimist.data.training_data import TrainingData
from optimist.distributed.strategy import Strategy
from optimist.distributed.topology import find_topology
from optimist.interfaces import Objective, Outcome
from optimist.model.adapters.lora import method_identity
from optimist.model.loading.for_training import RequestedModel, request_model
from optimist.model.loading.vocabulary import frozen_untrained_tokens
from optimist.objectives.catalog import load_tools, select_objective
from optimist.train import summary
from optimist.train.checks import check_own_model, validate_callbacks
from optimist.train.results import print_results
from optimist.train.run import start_run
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
    is_built_here = model is None

    # One process per device starts here. From now on, every rank runs every line.
    with start_run(args, "finetune", strategy) as run:
        with run.loading(dataset, val_dataset) as args:
            if model is None:
                model, data = load_model_and_data(args, run.checkpoint, dataset, val_dataset)
            else:
                data = load_data(
                    args, check_own_model(args, model), run.checkpoint, run.checkpoint, dataset, val_dataset
                )
            objective, reports = select_objective(args, model, data, objective)
            replies = SampleReplies(data, is_wanted=is_built_here)
            callbacks = [replies, *reports, *benchmark_callbacks(args, data), *validate_callbacks(callbacks)]

        # The trainer loads the weights, quantizing them if asked, and restores the state of a resumed run.
        trainer = Trainer(run, model, data, objective, callbacks, method_identity(args, model))
        outcome = trainer.fit()

        if outcome.stopped_by:
            summary.print_how_to_resume(args, outcome, "finetune", needs_python)
        elif run.fabric.is_global_zero:
            report(trainer, outcome, is_built_here, replies)
    return outcome


def load_model_and_data(
    args: FinetuneArgs, resumed: Path | None, dataset: UserData | None = None, val_dataset: UserData | None = None
) -> tuple[CausalLM, TrainingData]:
    request = find_model(args, resumed)
    request.spec.check_run(args.tensor_parallel, find_topology(args).ranks)
    data = load_data(args, request.length, request.tokenizer_folder, resumed, dataset, val_dataset)

    # The model is built on the meta device, for the longest example, with any adapter and any new tokens.
    build = partial(request.build, data.max_seq_length, data.needed_vocabulary(request.spec.vocab_size))
    model = build(data.new_tokens())

    # A base model may never have learned to write its template's markers, and LoRA leaves its head frozen.
    untrained = frozen_untrained_tokens(model, data.added_targets) if args.lora.r and not resumed else []
    if untrained and data.tokenizer:
        model = build(data.new_tokens() | {token: [] for token in untrained})
        markers = ", ".join(map(data.tokenizer.backend.id_to_token, untrained))
        data.description["Markers"] = f"the adapter also trains the rows of {markers}, which the model never learned"
    return model, data


def find_model(args: FinetuneArgs, resumed: Path | None = None, with_weights: bool = True) -> RequestedModel:
    if not (args.checkpoint_dir or (resumed and not args.lora.r)):
        raise UsageError("finetune needs a model: give --checkpoint_dir.", "checkpoint_dir")
    return request_model(args, resumed, with_weights)


def load_data(
    args: FinetuneArgs, length: int, folder: Path | None, resumed: Path | None, dataset: Any, val_dataset: Any
) -> TrainingData:
    """`folder` has the model's tokenizer and prompt style. `resumed` is the checkpoint that the run resumes."""
    if args.objective.samples_replies():
        if is_tokenized(dataset):
            raise UsageError(f"{args.objective.name} needs rows with prompts, not a tokenized dataset.")
        tools = load_tools(args)
        return load_prompts(args, make_encoder(args, length, folder, resumed), tools.definitions if tools else ())
    if is_tokenized(dataset):
        return tokenized_data(args, dataset, val_dataset, load_tokenizer(args, folder, resumed), length)
    return load_examples(args, length, folder, resumed).training_data(args.train.goldfish_k)


def load_tokenizer(args: FinetuneArgs, folder: Path | None, resumed: Path | None) -> Tokenizer | None:
    tokenizer = find_tokenizer(args, folder)
    if tokenizer is None or not args.data.chat_template:
        return tokenizer
    return with_chat_template(tokenizer, args.data.chat_template, resumed)


def load_examples(args: FinetuneArgs, length: int, folder: Path | None, resumed: Path | None = None) -> ExampleData:
    """Each example is rendered in the model's prompt style and tokenized. By default only its replies are targets."""
    return load_example_data(ExampleLoader(make_encoder(args, length, folder, resumed)), args.eval.part)


def make_encoder(args: FinetuneArgs, length: int, folder: Path | None, resumed: Path | None) -> ExampleEncoder:
    tokenizer = load_tokenizer(args, folder, resumed)
    if tokenizer is None:
        raise UsageError(f"{folder or 'the model'} has no tokenizer.json. Name a tokenizer with --tokenizer_dir.")
    saved = PromptSettings.from_checkpoint(folder) if folder else PromptSettings()
    if args.trains_on_pairs() and args.data.path is None:
        raise UsageError(f"{args.objective.name} needs pairs of a chosen and a rejected reply: give --data.path.")
    return (PairEncoder if args.trains_on_pairs() else ExampleEncoder)(args.data, tokenizer, length, saved)


def preview(args: FinetuneArgs, count: int = 3) -> str:
    """The first samples as the model will see them, with their targets between ⟦ and ⟧."""
    args = validate_args(args, "finetune")
    check_has_data(args)
    if args.has_data_per_rank():  # rank 0's
        topology = find_topology(args)
        args = dataclasses.replace(args, data=rank_data(args.data, 0, topology.ranks, topology.devices))
    request = find_model(args, with_weights=False)
    if args.objective.samples_replies():
        data = load_data(args, request.length, request.tokenizer_folder, None, None, None)
        assert data.tokenizer is not None
        prompts = (
            Sampler(data.train, 0, shuffled=False).batch([index]) for index in range(min(count, len(data.train)))
        )
        texts = (data.tokenizer.decode(each.inputs[0].tolist(), with_specials=True) for each in prompts)
        return "\n\n".join([f"{data.description['Data']}.", *texts])
    return load_examples(args, request.length, request.tokenizer_folder, None).preview(count)


def report(trainer: Trainer, outcome: Outcome, can_be_loaded: bool, replies: SampleReplies) -> None:
    args, model, data = trainer.args, trainer.model, trainer.data
    print_results(trainer, outcome)
    if not (data.tokenizer and can_be_loaded):
        summary.print_files(outcome, "the model", [])
        return
    replies.show(trainer)
    can_compare = (
        "val_loss" in outcome.validation
        and not args.objective.on_policy
        and args.starting_weights()
        and not args.has_data_per_rank()
    )
    commands = [
        *(["evaluate {} --baseline base"] if can_compare and args.data.path else []),
        "generate {} --prompt 'A question'",
        "chat {}",
        *([] if args.model_factory else ["export {} exported/"]),
    ]
    summary.print_files(outcome, "the adapter" if getattr(model, "adapter", None) else "the model", commands, args)


if __name__ == "__main__":
    raise SystemExit(run_command(finetune, preview))
