"""One run of a study: the name under which it is cached, and its stored result."""

import ast
import dataclasses
import functools
import hashlib
import io
import json
import math
import sys
import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from args import PretrainArgs, UsageError
from optim import plugins
from optim.catalog import OPTIMIZERS, Entry, find_optimizer, users_code
from optimist.checkpoint.provenance import code_hashes, read_code
from optimist.config.schema import PRETRAIN
from optimist.migrations.study import RELEASED_OPTIM_HASHES, upgrade_run_result
from optimist.optimizers.factory import decoupling, own_betas
from optimist.utils import files

FORMAT_VERSION = 1
RESULT_FILE = "result.json"
COSTS = ("tokens", "grad_evals", "seconds")
HINT_METRICS = ("hint_cosine", "hint_relative_error")

# Where things are stored or logged does not change a result. Data is identified by its content.
NOT_IN_NAME = {"out_dir", "resume", "logger_name", "tokenizer_dir", "log.project", "log.run", "log.group"}
NOT_IN_NAME |= {
    "data.path",
    "data.val_path",
    "data.built_in",
    "data.cache_dir",
    "train.save_interval",
    "train.keep_checkpoints",
}


@dataclass(frozen=True)
class Result:
    run: str  # the name of its run directory
    loss: float | None  # the final validation loss
    diverged: str | None  # the reason, if it did
    steps: int
    tokens: int
    grad_evals: int
    seconds: float  # in training steps only
    median_step_seconds: float
    curves: dict[str, list[tuple[int, float]]]
    failed: bool = False  # whether it raised an exception, which `diverged` then describes

    @property
    def score(self) -> float:
        return math.inf if self.loss is None else self.loss

    def to_dict(self) -> dict[str, Any]:
        return {
            "run": self.run,
            "loss": self.loss,
            "diverged": self.diverged,
            "steps": self.steps,
            "tokens": self.tokens,
            "grad_evals": self.grad_evals,
            "seconds": self.seconds,
            "median_step_seconds": self.median_step_seconds,
            "curves": self.curves,
        } | ({"failed": True} if self.failed else {})

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Result":
        keys = ("run", "loss", "diverged", "steps", "tokens", "grad_evals", "seconds", "median_step_seconds", "curves")
        return cls(**{key: stored[key] for key in keys}, failed=stored.get("failed", False))


def run_name(args: PretrainArgs, inputs: Any) -> str:
    """A hash that is equal for runs that must give the same result. `inputs` identifies the data and the weights."""
    # Options at their defaults are left out, so that adding an option renames no run.
    defaults = flatten_options(dataclasses.asdict(PretrainArgs())) | _frozen_defaults()
    options = flatten_options(dataclasses.asdict(args))
    settings = {key: value for key, value in options.items() if value != defaults[key] and key not in NOT_IN_NAME}
    for key in ("optim.name", "optim.hint_method", "model_factory"):
        if plugins.names_a_file(str(options[key])):
            path, _, name = options[key].rpartition(":")
            settings[key] = [_hash_file(path, key), name]
    others = _hash_other_code(args)
    if others:
        settings["code"] = others
    class_path = find_optimizer(args.optim.name).class_path
    if class_path.startswith(("torch.", "bitsandbytes.")) and not args.optim.groups:
        return files.fingerprint([settings, inputs, False])[:16]
    optim_hash = RELEASED_OPTIM_HASHES.get(hash_optim_source(), hash_optim_source())
    class_hashes = [] if plugins.names_a_file(class_path) else hash_class_source(class_path)
    return files.fingerprint([settings, inputs, optim_hash, *class_hashes])[:16]


def _hash_other_code(args: PretrainArgs) -> dict[str, Any]:
    """Groups' code, a user's imported modules, and a class's defaults."""
    optim = args.optim
    references = tuple(users_code(optim.name, optim.hint_method, optim.groups).items())
    others: dict[str, Any] = dict(hash_users_code(references))
    for option in ("optim.name", "optim.hint_method"):
        if len(others.get(option, ())) < 2:
            others.pop(option, None)
    if optim.name not in OPTIMIZERS:
        betas = own_betas(plugins.load(optim.name))
        if betas not in (None, Entry.betas):
            others["betas"] = betas
        arguments = decoupling(plugins.load(optim.name))
        if arguments:
            others["decoupling"] = arguments
    return others


@functools.cache
def hash_users_code(references: tuple[tuple[str, str], ...]) -> dict[str, list[str]]:
    hashes: dict[str, list[str]] = {}
    for option, reference in references:
        try:
            hashes |= code_hashes(read_code({option: reference}, plugins.load))
        except (OSError, ValueError) as error:
            raise UsageError(f"{option}: {error}.") from error
    return hashes


@functools.cache
def hash_optim_source() -> str:
    paths = sorted(Path(plugins.__file__).parent.glob("*.py"))
    return files.fingerprint([code_only(path.read_text(encoding="utf-8")) for path in paths])


def code_only(source: str) -> list[str]:
    """Its lines without comments and docstrings. Unlike a syntax tree, they are the same in every version of Python."""
    lines = source.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column]
    for node in ast.walk(ast.parse(source)):
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and node.end_lineno):
            continue
        if not lines[node.lineno - 1][: node.col_offset].strip():
            for row in range(node.lineno, node.end_lineno + 1):
                lines[row - 1] = ""
    return [line.rstrip() for line in lines if line.strip()]


@functools.cache
def hash_class_source(class_path: str) -> list[tuple[str, str]]:
    """For an optimizer class and each of its bases, the name and the hash of the module that defines it."""
    try:
        optimizer_class = plugins.load(class_path)
    except ValueError as error:
        raise UsageError(f"optim.name: {error}.") from error
    hashes = []
    for base in getattr(optimizer_class, "__mro__", ()):
        path = getattr(sys.modules.get(base.__module__), "__file__", None)
        if path and base.__module__.partition(".")[0] not in ("torch", "bitsandbytes", "optim"):
            hashes.append((base.__qualname__, _hash_file(path, "optim.name")))
    return hashes


def _hash_file(path: str, option: str) -> str:
    try:
        return hashlib.sha256(Path(path).expanduser().read_bytes()).hexdigest()
    except OSError as error:
        raise UsageError(f"{option}: cannot read {path}: {error.strerror}.") from error


@functools.cache
def _frozen_defaults() -> dict[str, Any]:
    return flatten_options(yaml.safe_load(Path(__file__).with_name("frozen_defaults.yaml").read_bytes()))


def load_result(run_dir: Path) -> Result | None:
    try:
        stored = json.loads((run_dir / RESULT_FILE).read_text(encoding="utf-8"))
        files.check_format_version(run_dir, stored["format_version"], FORMAT_VERSION)
        return Result.from_dict(upgrade_run_result(stored))
    except FileNotFoundError:
        return None
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{run_dir / RESULT_FILE} is damaged. Remove its directory to repeat the run.") from error


def flatten_options(config: dict[str, Any]) -> dict[str, Any]:
    """From a nested config to the value of each option, named as on the command line."""
    options: dict[str, Any] = {}
    for name, value in config.items():
        options |= {f"{name}.{key}": item for key, item in value.items()} if name in PRETRAIN.groups else {name: value}
    return options
