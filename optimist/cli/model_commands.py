"""The commands that take a trained model. Each one's docstring is its help."""

import inspect
import json
from pathlib import Path
from typing import Any

from optimist import api, console
from optimist.config.options import (
    BACKENDS,
    EXPORT_DTYPES,
    EXPORT_FORMATS,
    Parser,
    boolean,
    bounded,
    check_is_new_folder,
)
from optimist.config.parse import evaluation_data, split_words
from optimist.config.schema import FINETUNE
from optimist.data.splits import check_has_part
from optimist.process import keep_freed_memory


def evaluate(words: list[str]) -> int:
    """Measures a model's loss and perplexity on a file, and on multiple choice its accuracy.

    finetune's other options for reading the file apply too, such as --data.columns.output NAME.
    """
    parser = _parser("evaluate", evaluate.__doc__)
    option = parser.add_argument
    option("--data.path", metavar="PATH", help="The file, folder or glob to score. It is required.")
    option("--data.split", metavar="WEIGHTS", help="Scores only the part that a run with this split validates on.")
    option("--json", action="store_true", help="Prints the figures as JSON.")
    option("--eval.part", dest="part", choices=("val", "test"), help="The part of a split or folder. By default val.")
    option("--eval.max_samples", dest="max_samples", type=bounded(int, 1), help="Scores a fixed subset of this many.")
    option("--train.max_seq_length", dest="length", type=bounded(int, 1), help="By default the model's context.")
    option("--train.micro_batch_size", dest="micro", type=bounded(int, 1), default=4, help="By default 4.")
    data_words, own_words = _separate_data_options(words)
    options = parser.parse_args(own_words)
    data = evaluation_data(split_words(data_words, FINETUNE).flags)
    check_has_part(data, options.part)  # a mistyped path should not wait for torch

    from optimist.inference.evaluate import format_metrics

    keep_freed_memory()
    limits = dict(max_samples=options.max_samples, max_seq_length=options.length, micro_batch_size=options.micro)
    with console.stdout_to_stderr(options.json):
        metrics = _load(vars(options)).evaluate(data, part=options.part, **limits)
    print(json.dumps(metrics, indent=2) if options.json else format_metrics(metrics))
    return 0


def generate(words: list[str]) -> int:
    """Continues a prompt with a trained model, or replies to it in the style that the model was finetuned with."""
    parser = _parser("generate", generate.__doc__)
    option = parser.add_argument
    option("--prompt", default="", help="The text or the instruction. By default the model starts a document.")
    option("--input", default="", help="What the instruction is to be applied to.")
    option("--system", default="", help="A system message.")
    option("--prompt_style", help="chat, plain, or a style of litgpt's such as alpaca. By default the checkpoint's.")
    option("--max_new_tokens", type=bounded(int, 1), default=200, help="The most tokens to add. By default 200.")
    option("--temperature", type=bounded(float, 0), default=0.8, help="0 takes the most likely token. By default 0.8.")
    option(
        "--top_k", type=bounded(int, 1), default=50, help="Samples from this many most likely tokens. By default 50."
    )
    option("--top_p", type=bounded(float, 0, 1), default=1.0, help="Samples from this much probability. By default 1.")
    option("--seed", type=bounded(int, 0, 2**32), default=42, help="By default 42.")
    options = vars(parser.parse_args(words))
    with console.stdout_to_stderr():
        text = _load(options).generate(**options)
    print(console.printable(text))
    return 0


def export(words: list[str]) -> int:
    """Writes a model as a safetensors folder that transformers loads. An adapter is merged, or written for PEFT."""
    parser = _parser("export", export.__doc__)
    option = parser.add_argument
    option("out_dir", type=Path, help="A folder that is new or empty.")
    formats = "peft writes the adapter alone. By default transformers."
    option("--format", choices=EXPORT_FORMATS, default="transformers", help=formats)
    option("--dtype", choices=EXPORT_DTYPES, default="float32", help="By default float32.")
    options = vars(parser.parse_args(words))
    check_is_new_folder(options["out_dir"])
    _load(options).export(**options)
    return 0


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
