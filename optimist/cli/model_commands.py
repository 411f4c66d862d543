"""The commands that take a trained model. Each one's docstring is its help."""

import dataclasses
import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from args import ExampleArgs, UsageError, split_names
from optimist import api
from optimist.config.options import (
    BACKENDS,
    EXPORT_FORMATS,
    GGUF_DTYPES,
    PRECISIONS,
    Parser,
    boolean,
    bounded,
    check_export,
)
from optimist.config.parse import evaluation_data, split_words
from optimist.config.schema import FINETUNE
from optimist.data.splits import check_has_part
from optimist.utils import console
from optimist.utils.process import keep_freed_memory, preserve_process_state


def evaluate(words: list[str]) -> int:
    """Measures a model's loss and accuracy on data or on benchmarks, alone or against a baseline.

    With no data, it takes what the run validated on. finetune's other options for reading files apply too, such as
    --data.columns.output NAME, and --data.val_path.NAME PATH for each of several sets.
    """
    parser = _parser("evaluate", evaluate.__doc__)
    option = parser.add_argument
    option("--data.path", metavar="PATH", help="The file, folder or glob to score.")
    option("--data.split", metavar="WEIGHTS", help="Scores only the part that a run with this split validates on.")
    option("--baseline", metavar="OTHER", help="A model to compare with, or base for the run's starting point.")
    option("--out", metavar="FILE.html", type=Path, help="The comparison's page. By default in out/comparisons/.")
    option("--json", action="store_true", help="Prints the figures as JSON.")
    option("--eval.part", dest="part", choices=("val", "test"), help="The part of a split or folder. By default val.")
    option("--eval.max_samples", dest="max_samples", type=bounded(int, 1), help="Scores a fixed subset of this many.")
    option("--train.max_seq_length", dest="length", type=bounded(int, 1), help="By default the model's context.")
    option("--train.micro_batch_size", dest="micro", type=bounded(int, 1), default=4, help="By default 4.")
    option("--tasks", metavar="A,B", help="Tasks of lm-evaluation-harness to run.")
    option("--include_path", metavar="DIR", help="A folder with your own tasks' YAML files.")
    option("--num_fewshot", type=bounded(int, 0), help="Examples in each prompt. By default the task's own number.")
    option("--apply_chat_template", action="store_true", help="Puts each task's prompts in the model's chat template.")
    data_words, own_words = _separate_data_options(words)
    options = parser.parse_args(own_words)
    needs = dict.fromkeys(("include_path", "num_fewshot", "apply_chat_template"), "tasks") | {"out": "baseline"}
    for name, needed in needs.items():
        if getattr(options, name) is not parser.get_default(name) and getattr(options, needed) is None:
            raise UsageError(f"--{name} cannot apply: it needs --{needed}.")
    if options.tasks is not None and not split_names(options.tasks):
        raise UsageError("--tasks takes names such as hellaswag,arc_easy.")
    data = None
    if data_words or options.part or options.tasks is None:
        data = evaluation_data(split_words(data_words, FINETUNE).flags)
        for path, _ in data.mixture() if data.path else ():  # a mistyped path should not wait for torch
            check_has_part(dataclasses.replace(data, path=path), options.part)

    keep_freed_memory()
    with console.stdout_to_stderr(options.json):
        results, text = _evaluate(options, data)
    print(json.dumps(results, indent=2, default=str) if options.json else text)
    return 0


def _evaluate(options: Any, data: ExampleArgs | None) -> tuple[dict[str, Any], str]:
    """The figures, and the same for a terminal."""
    from optimist.inference.comparison.baseline import Comparison
    from optimist.inference.comparison.page import default_page
    from optimist.inference.evaluate import Limits, evaluate_model, format_metrics
    from optimist.inference.tasks import TaskOptions, run_tasks

    model = _load(dict(vars(options)))
    limits = Limits(options.part, options.max_samples, options.length, options.micro)
    chosen = options.include_path, options.max_samples, options.num_fewshot, options.apply_chat_template, options.length
    tasks = None if options.tasks is None else TaskOptions(options.tasks, *chosen)
    with preserve_process_state():
        if options.baseline is not None:
            page = options.out or default_page(options.checkpoint, options.baseline)
            comparison = Comparison(model, options.baseline, page)
            results = comparison.run(data, limits, tasks)
            return results, f"{comparison.findings.as_text()}\n\nWrote {page}."
        metrics = evaluate_model(model, data, limits) if data else {}
        if tasks is None:
            return metrics, format_metrics(metrics)
        from optimist.model.harness import format_results

        results = run_tasks(model, tasks)
        table = console.printable(format_results(results))
        return (metrics | {"tasks": results}, f"{format_metrics(metrics)}\n\n{table}") if metrics else (results, table)


def chat(words: list[str]) -> int:
    """Chats with a model, and streams its replies.

    From a pipe, each line is a user's turn, and standard output has only the replies. On a terminal, /reset starts
    again, Ctrl-C cuts a reply short, and Ctrl-D ends the chat. Sampling defaults to the model's generation settings.
    """
    parser = _parser("chat", chat.__doc__)
    _add_sampling_options(parser, max_new_tokens=512)
    options = vars(parser.parse_args(words))
    with console.stdout_to_stderr():
        conversation = _load(options).chat(**options)
    is_terminal = sys.stdin.isatty()
    for line in _typed_lines() if is_terminal else sys.stdin:
        if is_terminal and line.strip() == "/reset":
            conversation.reset()
        elif line.strip():
            try:
                with closing(conversation.stream(line.rstrip("\r\n").removeprefix("\ufeff"))) as pieces:
                    for piece in pieces:
                        print(console.printable(piece), end="", flush=True)
            except (KeyboardInterrupt, UsageError) as error:
                if not is_terminal:
                    raise
                console.warn(str(error) or "the reply was cut short.")
            print("\n" if is_terminal else "", flush=True)
    return 0


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives input() line editing)
    with suppress(EOFError):
        while True:
            yield input("> ")


def generate(words: list[str]) -> int:
    """Replies to a prompt, or to each row of a file, in the style that the model was finetuned with.

    A model that was only pretrained continues the text. Sampling defaults to the model's generation settings, or else
    to a temperature of 0.8 and a top_k of 50. finetune's options for reading files apply too.
    """
    parser = _parser("generate", generate.__doc__)
    option = parser.add_argument
    option("--prompt", default="", help="The text or the instruction. By default the model starts a document.")
    option("--input", default="", help="What the instruction is to be applied to.")
    option("--data.path", metavar="PATH", help="Rows to reply to, in any schema of finetuning. They need no replies.")
    option("--out", metavar="FILE.jsonl", help="Gets each row with its reply. The same command goes on after a kill.")
    option("--samples", type=bounded(int, 1), help="Gives this many replies to each prompt.")
    option("--batch_size", type=bounded(int, 1), help="The most replies to generate at once. By default 64.")
    _add_sampling_options(parser, max_new_tokens=200)
    data_words, own_words = _separate_data_options(words)
    options = vars(parser.parse_args(own_words))
    del options["data.path"]
    if data_words or options["out"]:
        return _generate_file(options, data_words)
    del options["out"]
    with console.stdout_to_stderr():
        found = _load(options).generate(**options)
    print(console.printable("\n\n---\n\n".join(found) if options["samples"] else found))
    return 0


def _generate_file(options: dict[str, Any], data_words: list[str]) -> int:
    style = options.pop("prompt_style")
    data = evaluation_data(split_words(data_words + (["--data.prompt_style", style] if style else []), FINETUNE).flags)
    if not (data.path and options["out"]):
        raise UsageError("--data.path and --out go together: the rows, and a .jsonl file for their replies.")
    for name in ("prompt", "input", "system"):
        if options.pop(name):
            raise UsageError(f"--{name} cannot apply: each row has its own. See --data.columns.")
    keep_freed_memory()
    try:
        _load(options).generate_file(data, **options)
    except KeyboardInterrupt:
        console.say(f"\nStopped. {options['out']} has the replies so far, and the same command goes on from there.")
        return 75
    return 0


def average(words: list[str]) -> int:
    """Writes the mean of several checkpoints' weights, as a model that every command takes.

    They should be near each other, as a run's last checkpoints and its branches are. Adapters are merged first.
    """
    parser = Parser("average", average.__doc__)
    option = parser.add_argument
    option(
        "checkpoints", nargs="+", metavar="CHECKPOINT", help="Runs, their checkpoints, or other models of one shape."
    )
    option("--out_dir", required=True, type=Path, help="A folder that holds no model yet.")
    _add_code_options(parser)
    options = vars(parser.parse_args(words))
    api.average(*options.pop("checkpoints"), **options)
    return 0


def export(words: list[str]) -> int:
    """Writes a model as a folder that transformers loads, or a GGUF file. An adapter is merged, or written for PEFT."""
    parser = _parser("export", export.__doc__, has_precision=False)
    option = parser.add_argument
    option("out_dir", type=Path, help="A folder that holds no model yet, or for gguf a new file.")
    formats = "peft writes the adapter alone, and gguf is for llama.cpp. By default transformers."
    option("--format", choices=EXPORT_FORMATS, default="transformers", help=formats)
    dtypes = "By default the published model's, or else float32, and for gguf f16. The last four are for gguf."
    option("--dtype", choices=GGUF_DTYPES, help=dtypes)
    option("--text_only", action="store_true", help="Leaves out a multimodal model's other towers.")
    option("--push", metavar="NAME", help="Then uploads it to this repository on the Hugging Face Hub.")
    option("--public", action="store_true", help="Lets that repository be public. By default it must be private.")
    options = vars(parser.parse_args(words))
    check_export(*(options[name] for name in ("out_dir", "format", "dtype", "push", "public")))
    _load(options).export(**options)
    return 0


def _add_sampling_options(parser: Parser, max_new_tokens: int) -> None:
    option = parser.add_argument
    option("--system", default="", help="A system message.")
    option("--prompt_style", help="chat, plain, or a style of litgpt's such as alpaca. By default the checkpoint's.")
    length = f"The most tokens to add. By default {max_new_tokens}."
    option("--max_new_tokens", type=bounded(int, 1), default=max_new_tokens, help=length)
    option("--temperature", type=bounded(float, 0), help="0 takes the most likely token.")
    option("--top_k", type=bounded(int, 1), help="Samples from this many most likely tokens.")
    option("--top_p", type=bounded(float, 0, 1), help="Samples from this much probability.")
    option("--seed", type=bounded(int, 0, 2**32), default=42, help="By default 42.")


def _load(options: dict[str, Any]) -> Any:
    """Takes the options that it uses out of `options`."""
    return api.load(**{name: options.pop(name) for name in inspect.signature(api.load).parameters if name in options})


def _parser(command: str, description: str | None, has_precision: bool = True) -> Parser:
    parser = Parser(command, description)
    option = parser.add_argument
    option(
        "checkpoint",
        help="A run or its final/, best/ or step-*/, a litgpt, Hugging Face or PEFT folder, or a Hub name.",
    )
    option("--tokenizer_dir", help="A folder or Hugging Face name. By default the checkpoint's tokenizer.")
    option("--base", help="Where an adapter's base model is now, if it has moved.")
    option("--model_name", help="litgpt's name for a model's architecture, if transformers does not know it.")
    option("--model_backend", choices=BACKENDS, default="auto", help="By default a checkpoint's own, or as in a run.")
    option("--revision", help="A branch, tag or commit on Hugging Face.")
    _add_code_options(parser)
    if has_precision:
        option("--precision", choices=PRECISIONS, help="By default 16 bits on a GPU, and 32-true on a CPU.")
    return parser


def _add_code_options(parser: Parser) -> None:
    option = parser.add_argument
    option("--model_factory", metavar="FILE.py:NAME", help="The function that the checkpoint's run was given.")
    trust: Any = dict(nargs="?", const=True, default=False, type=boolean, metavar="true")
    option("--trust_remote_code", **trust, help="Runs the Python code that comes with the model.")


def _separate_data_options(words: list[str]) -> tuple[list[str], list[str]]:
    """The words of the --data.* options, and the others."""
    parts: tuple[list[str], list[str]] = [], []
    awaits_value = False
    for word in words:
        is_data = word.startswith("--data.") or (awaits_value and not word.startswith("--"))
        parts[0 if is_data else 1].append(word)
        awaits_value = word.startswith("--data.") and "=" not in word
    return parts
