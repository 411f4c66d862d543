"""The commands that take a trained model. Each one's docstring is its help."""

import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from args import UsageError, split_names
from optimist import api
from optimist.config.options import BACKENDS, EXPORT_FORMATS, GGUF_DTYPES, Parser, boolean, bounded, check_export
from optimist.config.parse import evaluation_data, split_words
from optimist.config.schema import FINETUNE
from optimist.data.splits import check_has_part
from optimist.utils import console
from optimist.utils.process import keep_freed_memory


def evaluate(words: list[str]) -> int:
    """Measures a model's loss and perplexity on a file, and on multiple choice its accuracy. Or it runs benchmarks.

    finetune's other options for reading the file apply too, such as --data.columns.output NAME.
    """
    parser = _parser("evaluate", evaluate.__doc__)
    option = parser.add_argument
    option("--data.path", metavar="PATH", help="The file, folder or glob to score. It or --tasks is required.")
    option("--data.split", metavar="WEIGHTS", help="Scores only the part that a run with this split validates on.")
    option("--json", action="store_true", help="Prints the figures as JSON.")
    option("--eval.part", dest="part", choices=("val", "test"), help="The part of a split or folder. By default val.")
    option("--eval.max_samples", dest="max_samples", type=bounded(int, 1), help="Scores a fixed subset of this many.")
    option("--train.max_seq_length", dest="length", type=bounded(int, 1), help="By default the model's context.")
    option("--train.micro_batch_size", dest="micro", type=bounded(int, 1), default=4, help="By default 4.")
    option("--tasks", metavar="A,B", help="Tasks of lm-evaluation-harness to run, in place of a file.")
    option("--include_path", metavar="DIR", help="A folder with your own tasks' YAML files.")
    option("--num_fewshot", type=bounded(int, 0), help="Examples in each prompt. By default the task's own number.")
    option("--apply_chat_template", action="store_true", help="Puts each task's prompts in the model's chat template.")
    data_words, own_words = _separate_data_options(words)
    options = parser.parse_args(own_words)
    if options.tasks is not None:
        return _evaluate_tasks(options, data_words)
    for name in ("include_path", "num_fewshot", "apply_chat_template"):
        if getattr(options, name) is not parser.get_default(name):
            raise UsageError(f"--{name} cannot apply: it needs --tasks.")
    data = evaluation_data(split_words(data_words, FINETUNE).flags)
    check_has_part(data, options.part)  # a mistyped path should not wait for torch

    from optimist.inference.evaluate import format_metrics

    keep_freed_memory()
    limits = dict(max_samples=options.max_samples, max_seq_length=options.length, micro_batch_size=options.micro)
    with console.stdout_to_stderr(options.json):
        metrics = _load(vars(options)).evaluate(data, part=options.part, **limits)
    print(json.dumps(metrics, indent=2) if options.json else format_metrics(metrics))
    return 0


def _evaluate_tasks(options: Any, data_words: list[str]) -> int:
    if data_words or options.part or not split_names(options.tasks):
        raise UsageError("--tasks takes names such as hellaswag,arc_easy, and no data options. Each task has its data.")
    with console.stdout_to_stderr(options.json):
        from optimist.model.harness import format_results

        names = ("include_path", "num_fewshot", "apply_chat_template")
        chosen = {name: getattr(options, name) for name in names} | {"max_seq_length": options.length}
        results = _load(vars(options)).evaluate_tasks(options.tasks, limit=options.max_samples, **chosen)
    print(json.dumps(results, indent=2, default=str) if options.json else console.printable(format_results(results)))
    return 0


def chat(words: list[str]) -> int:
    """Chats with a model, and streams its replies.

    From a pipe, each line is a user's turn, and standard output has only the replies. On a terminal, /reset starts
    again, Ctrl-C cuts a reply short, and Ctrl-D ends the chat. Sampling defaults to the model's generation settings.
    """
    parser = _parser("chat", chat.__doc__)
    _add_sampling_options(parser, {"max_new_tokens": 512})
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
    """Continues a prompt with a trained model, or replies to it in the style that the model was finetuned with."""
    parser = _parser("generate", generate.__doc__)
    option = parser.add_argument
    option("--prompt", default="", help="The text or the instruction. By default the model starts a document.")
    option("--input", default="", help="What the instruction is to be applied to.")
    _add_sampling_options(parser, {"max_new_tokens": 200, "temperature": 0.8, "top_k": 50, "top_p": 1.0})
    options = vars(parser.parse_args(words))
    with console.stdout_to_stderr():
        text = _load(options).generate(**options)
    print(console.printable(text))
    return 0


def export(words: list[str]) -> int:
    """Writes a model as a folder that transformers loads, or a GGUF file. An adapter is merged, or written for PEFT."""
    parser = _parser("export", export.__doc__)
    option = parser.add_argument
    option("out_dir", type=Path, help="A folder that holds no model yet, or for gguf a new file.")
    formats = "peft writes the adapter alone, and gguf is for llama.cpp. By default transformers."
    option("--format", choices=EXPORT_FORMATS, default="transformers", help=formats)
    option("--dtype", choices=GGUF_DTYPES, help="By default float32, and for gguf f16. The last four are for gguf.")
    options = vars(parser.parse_args(words))
    check_export(options["out_dir"], options["format"], options["dtype"])
    _load(options).export(**options)
    return 0


def _add_sampling_options(parser: Parser, defaults: dict[str, float]) -> None:
    def option(name: str, kind: Any, text: str) -> None:
        default = f" By default {defaults[name]:g}." if name in defaults else ""
        parser.add_argument(f"--{name}", type=kind, default=defaults.get(name), help=text + default)

    parser.add_argument("--system", default="", help="A system message.")
    option("prompt_style", str, "chat, plain, or a style of litgpt's such as alpaca. By default the checkpoint's.")
    option("max_new_tokens", bounded(int, 1), "The most tokens to add.")
    option("temperature", bounded(float, 0), "0 takes the most likely token.")
    option("top_k", bounded(int, 1), "Samples from this many most likely tokens.")
    option("top_p", bounded(float, 0, 1), "Samples from this much probability.")
    parser.add_argument("--seed", type=bounded(int, 0, 2**32), default=42, help="By default 42.")


def _load(options: dict[str, Any]) -> Any:
    """Takes the options that it uses out of `options`."""
    return api.load(**{name: options.pop(name) for name in inspect.signature(api.load).parameters})


def _parser(command: str, description: str | None) -> Parser:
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
    option("--model_factory", metavar="FILE.py:NAME", help="The function that the checkpoint's run was given.")
    option("--revision", help="A branch, tag or commit on Hugging Face.")
    trust: Any = dict(nargs="?", const=True, default=False, type=boolean, metavar="true")
    option("--trust_remote_code", **trust, help="Runs the Python code that comes with the model.")
    return parser


def _separate_data_options(words: list[str]) -> tuple[list[str], list[str]]:
    """The words of the --data.* options, and the others."""
    parts: tuple[list[str], list[str]] = [], []
    awaits_value = False
    for word in words:
        is_data = word.startswith("--data.") or (awaits_value and not word.startswith("--"))
        parts[0 if is_data else 1].append(word)
        awaits_value = word.startswith("--data.") and "=" not in word
    return parts
