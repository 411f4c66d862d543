"""The commands that take a trained model. Each one's docstring is its help."""

import json
from pathlib import Path

from args import ExampleArgs, UsageError
from optimist import console
from optimist.cli.options import Parser, bounded
from optimist.config import parse as arguments
from optimist.config.schema import FINETUNE
from optimist.data.sources import find_files

_DATA_OPTIONS = {"path", "split", "format", "encoding", "quoted", "text_column", "shape", "columns", "answer_form"}
_DATA_OPTIONS |= {"prompt_style", "mask_prompt"}


def evaluate(words: list[str]) -> int:
    """Measures a model's loss and perplexity on a file, and on multiple choice its accuracy.

    finetune's other options for reading the file apply too, such as --data.columns.output NAME.
    """
    parser = _parser("evaluate", evaluate.__doc__)
    option = parser.add_argument
    option("--data.path", metavar="PATH", help="The file, folder or glob to score. It is required.")
    option("--data.split", metavar="WEIGHTS", help="Scores only the part that a run with this split validates on.")
    option("--json", action="store_true", help="Prints the figures as JSON.")
    option("--eval.part", dest="part", choices=("val", "test"), help="The part of --data.split. By default val.")
    option("--eval.max_samples", dest="most", type=bounded(int, 1), help="Scores a fixed choice of this many.")
    option("--train.max_seq_length", dest="length", type=bounded(int, 1), help="By default the model's context.")
    option("--train.micro_batch_size", dest="micro", type=bounded(int, 1), default=4, help="By default 4.")
    data_words, own_words = _without_data_options(words)
    options = parser.parse_args(own_words)
    data = _data_arguments(data_words)
    if options.part and data.split is None:
        raise UsageError("--eval.part cannot apply: data.split is not set.")
    find_files(data.path or "", data, "data.path")

    from optimist.inference.evaluate import as_text, measure
    from optimist.inference.model import TrainedModel

    with console.stdout_to_stderr(options.json):
        trained = TrainedModel.named(options.checkpoint, options.tokenizer_dir, options.base, options.model_name)
        figures = measure(trained, data, options.part or "val", options.length, options.most, options.micro)
    print(json.dumps(figures, indent=2) if options.json else as_text(figures))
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
    option("--temperature", type=bounded(float, 0), default=0.8, help="0 takes the likeliest token. By default 0.8.")
    option("--top_k", type=bounded(int, 1), default=50, help="Draws from this many likeliest tokens. By default 50.")
    option("--top_p", type=bounded(float, 0, 1), default=1.0, help="Draws from this much probability. By default 1.")
    option("--seed", type=bounded(int, 0, 2**32), default=42, help="By default 42.")
    options = vars(parser.parse_args(words))

    from optimist.data.examples.schemas import Instruction
    from optimist.inference.model import TrainedModel

    with console.stdout_to_stderr():
        trained = TrainedModel.named(*map(options.pop, ("checkpoint", "tokenizer_dir", "base", "model_name")))
        request = Instruction(options.pop("prompt"), options.pop("input"), system=options.pop("system"))
        text = trained.generate(request, options.pop("prompt_style"), **options)
    print(console.printable(text))
    return 0


def export(words: list[str]) -> int:
    """Writes a model as a safetensors folder that transformers loads. An adapter is merged, or written for PEFT."""
    parser = _parser("export", export.__doc__)
    option = parser.add_argument
    option("out_dir", type=Path, help="A folder that is new or empty.")
    option(
        "--format",
        choices=("transformers", "peft", "litgpt"),
        default="transformers",
        help="peft writes the adapter alone. By default transformers.",
    )
    option("--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="By default float32.")
    options = parser.parse_args(words)
    target = options.out_dir.expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{options.out_dir} exists and is not an empty folder. Choose another.")

    from optimist.inference.export import export_to
    from optimist.inference.model import TrainedModel

    trained = TrainedModel.named(options.checkpoint, options.tokenizer_dir, options.base, options.model_name)
    export_to(trained, target, options.format, options.dtype)
    return 0


def _parser(command: str, description: str | None) -> Parser:
    parser = Parser(command, description)
    option = parser.add_argument
    option(
        "checkpoint", help="A run's final/, best/ or step-*/, a litgpt or Hugging Face folder, or a Hugging Face name."
    )
    option("--tokenizer_dir", help="A folder or Hugging Face name. By default the checkpoint's tokenizer.")
    option("--base", help="Where an adapter's base model is now, if it has moved.")
    option("--model_name", help="litgpt's name for a Hugging Face model's architecture, if it asks for one.")
    return parser


def _without_data_options(words: list[str]) -> tuple[list[str], list[str]]:
    """The words of the --data.* options, and the others."""
    parts: tuple[list[str], list[str]] = [], []
    awaits_value = False
    for word in words:
        is_data = word.startswith("--data.") or (awaits_value and not word.startswith("--"))
        parts[not is_data].append(word)
        awaits_value = word.startswith("--data.") and "=" not in word
    return parts


def _data_arguments(words: list[str]) -> ExampleArgs:
    values: dict = {}
    for setting in arguments.split_words(words, FINETUNE).flags:
        name = FINETUNE.option_of(setting).removeprefix("data.")
        if name not in _DATA_OPTIONS:
            raise UsageError(f"--{setting.key} cannot apply to evaluate.")
        value = FINETUNE.typed_value(setting)
        values[name] = values.get(name, {}) | {setting.path[2]: value} if setting.path[2:] else value
    data = ExampleArgs(**values)
    if data.path is None or len(data.mixture()) > 1:
        raise UsageError("evaluate needs --data.path: a file, a folder, a glob or a list of them, without weights.")
    data.path = data.mixture()[0][0]
    return data
