"""Aliases: translates the options of litgpt and trainit into ours. No other module knows about them."""

import dataclasses
import sys
from dataclasses import dataclass, field
from typing import Any

from args import LORA_TARGETS, PretrainArgs, TrainArgs
from optimist.config.sources import Setting, read_flag
from optimist.distributed.topology import find_topology

_ALIASES = {
    **{f"train.{name}": f"optim.{name}" for name in ("learning_rate", "weight_decay", "beta1", "beta2")},
    **{f"train.{name}": f"optim.{name}" for name in ("max_norm", "min_lr", "random_scaling")},
    "train.gradient_clip_val": "optim.max_norm",
    "optimizer.lr": "optim.learning_rate",
    "optimizer.beta": "optim.beta1",
    "optimizer.beta_2": "optim.beta2",
    "optimizer.lr_config.lr": "optim.learning_rate",
    "optimizer.lr_config.schedule": "optim.schedule",
    "optimizer.lr_config.warmup": "train.lr_warmup_steps",
    "optimizer.lr_config.max_steps": "train.lr_decay_steps",
    **{f"optimizer.{name}": f"optim.init_args.{name}" for name in ("c", "correlation", "mu")},
    "optimizer.init_args.lr": "optim.learning_rate",
    **{f"optimizer.init_args.{name}": f"optim.{name}" for name in ("weight_decay", "eps")},
    "random_seed": "seed",
    "logging.wandb_project": "log.project",
    "logging.wandb_name": "log.run",
    **{f"data.{name}": "data.path" for name in ("train_data_path", "json_path")},
    "data.val_data_path": "data.val_path",
    **{f"lora_{name}": f"lora.{name}" for name in ("r", "alpha", "dropout", *LORA_TARGETS)},
}
_UNSUPPORTED = {
    "access_token",
    "eval.evaluate_example",
    *(f"log.{name}" for name in ("teamspace", "metadata", "log_model", "save_logs", "checkpoint_name")),
    *(f"data.{name}" for name in ("seed", "num_workers", "ignore_index")),
}
_FOR_FINETUNING = ("data.mask_prompt", "data.prompt_style")
_KEPT_FOR_BUILTINS = (*_FOR_FINETUNING, "data.val_split_fraction")

# The learning rates and betas of trainit's conf/optimizer files.
_ROOT_EPS = {"eps": 0.0, "eps_root": 1e-8}
_ADAM_BETAS = {"beta1": 0.9, "beta2": 0.999}
_TRAINIT_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "adamw": {"learning_rate": 1e-3, **_ADAM_BETAS, "eps": 1e-8},
    "ftrl": {"learning_rate": 1e-3, "beta1": 0.99, "beta2": 0.9801, **_ROOT_EPS},
    "oftrl": {"learning_rate": 3e-4, **_ADAM_BETAS, **_ROOT_EPS},
    "aoftrl": {"learning_rate": 3e-4, **_ADAM_BETAS, **_ROOT_EPS},
    "omd": {"learning_rate": 1e-3, "beta1": 0.9},
    "oomd": {"learning_rate": 1e-3, "beta1": 0.9},
    "aoomd": {"learning_rate": 1e-2, "beta1": 0.9, "beta2": 0.9},
    "ogd": {"learning_rate": 1e-4, "beta1": 0.9},
    "eg": {"learning_rate": 3e-2, **_ROOT_EPS},
    "sgd": {"learning_rate": 3e-2},
}
# litgpt's AdamW uses torch's defaults.
_LITGPT_ADAMW = {"name": "adamw", "learning_rate": 1e-3, **_ADAM_BETAS, "weight_decay": 0.01}
_CHEATING_KEYS = ("train.use_cheat_hints", "train.use_cheat_hint", "optimizer.cheating")


def resolve_alias(key: str) -> str:
    return _ALIASES.get(key, key)


def read_positional(word: str, is_first: bool, recipe: str) -> list[Setting] | None:
    """Reads a positional argument: trainit's `key=value`, or litgpt's leading model name."""
    key, equals, value = word.partition("=")
    if equals:
        return read_flag(key.lstrip("+"), value)
    if not is_first:
        return None
    return read_flag("checkpoint_dir" if recipe == "finetune" else "model_name", word)


@dataclass
class Translator:
    """Translates the sources of one run, in order."""

    recipe: str = "pretrain"
    unsupported: list[Setting] = field(default_factory=list)
    _builtin_dataset: Setting | None = None
    _accumulation: dict[str, Setting] = field(default_factory=dict)

    def translate(self, source: list[Setting]) -> list[Setting]:
        """Returns the source in our options. Implied settings come first, so that explicit ones override them."""
        implied: list[Setting] = []
        explicit: list[Setting] = []
        for setting in source:
            if setting.path[:2] == ("data", "init_args"):
                if self._builtin_dataset and setting.path[2:] and f"data.{setting.path[2]}" not in _KEPT_FOR_BUILTINS:
                    self.unsupported.append(setting)
                    continue
                setting = dataclasses.replace(setting, path=("data", *setting.path[2:]))
            implied += self._implied(setting)
            explicit += self._explicit(setting)
        self._check_conflicts(source, explicit)
        return implied + explicit

    def finish(self, values: dict[str, Any]) -> dict[str, Any]:
        """Returns the options that follow from the merged `values`: the global batch size, for trainit's flags."""
        if self._builtin_dataset and values.get("data.path") is None:
            raise self._builtin_dataset.error(
                f"{self._builtin_dataset.value} is one of litgpt's built-in datasets, which Optimist does not "
                "download. Name your copy of it with --data.path: its text, or litdata's tokenized chunks."
            )
        enabled, steps = (self._accumulation.get(name) for name in ("accumulate_gradients", "accumulation_steps"))
        if steps is None:
            if enabled and enabled.value:
                raise enabled.error("train.accumulate_gradients=True needs train.accumulation_steps=K.")
            return {}
        if not (enabled and enabled.value):
            raise steps.error("train.accumulation_steps needs train.accumulate_gradients=True.")
        micro_batch_size = values.get("train.micro_batch_size", TrainArgs.micro_batch_size)
        if not all(type(number) is int and number >= 1 for number in (steps.value, micro_batch_size)):
            raise steps.error("train.accumulation_steps and train.micro_batch_size must be whole numbers from 1.")
        names = ("accelerator", "devices", "num_nodes", "tensor_parallel", "pipeline_parallel", "context_parallel")
        hardware = {name: values[name] for name in names if name in values}
        ranks = find_topology(PretrainArgs(**hardware, train=TrainArgs(global_batch_size=sys.maxsize))).data_ranks
        return {"train.global_batch_size": steps.value * micro_batch_size * ranks}

    def _implied(self, setting: Setting) -> list[Setting]:
        if setting.key in ("optimizer", "optimizer.class_path") and setting.value is not None:
            options = _optimizer_options(str(setting.value))
            implied = {f"optim.{name}": value for name, value in options.items()}
            if self.recipe == "finetune":  # those learning rates are for pretraining
                implied.pop("optim.learning_rate", None)
            elif "optim.learning_rate" in implied:  # the other tool derives nothing
                implied["derive_defaults"] = False
            return [setting.implies(option, value) for option, value in implied.items()]
        if setting.key in ("logging.wandb_project", "logging.wandb_name") and setting.value is not None:
            return [setting.implies("logger_name", "wandb")]
        return []

    def _explicit(self, setting: Setting) -> list[Setting]:
        key, value = setting.key, setting.value
        if key in ("optimizer", "optimizer.class_path") or (key == "eval.max_new_tokens" and value is None):
            return []
        if key in _ALIASES:
            return [setting.renamed(_ALIASES[key])]
        if key == "optimizer.init_args.betas":
            if not (isinstance(value, list) and len(value) == 2):
                raise setting.error(f"{key} must be two numbers, such as [0.9, 0.95].")
            return [setting.implies("optim.beta1", value[0]), setting.implies("optim.beta2", value[1])]
        if key in _CHEATING_KEYS:
            return [setting.implies("optim.hint_method", "cheating")] if _read_bool(setting) else []
        if key == "train.use_amp":
            return [setting.implies("precision", "16-mixed" if _read_bool(setting) else "32-true")]
        if key == "data.val_split_fraction" and isinstance(value, float):
            return [setting.implies("data.split", [1 - value, value])]
        if setting.path[0] == "optimizer":
            return [dataclasses.replace(setting, path=("optim", *setting.path[1:]))]

        if key in ("train.accumulate_gradients", "train.accumulation_steps"):
            self._accumulation[setting.path[1]] = setting
            if key.endswith("gradients"):
                _read_bool(setting)
        elif key in ("data", "data.class_path") and isinstance(value, str):
            self._builtin_dataset = None if value.rpartition(".")[2] in ("TextFiles", "JSON") else setting
        elif self._is_unsupported(setting):
            if value is not None:
                self.unsupported.append(setting)
        else:
            return [setting]
        return []

    def _is_unsupported(self, setting: Setting) -> bool:
        if setting.key in _FOR_FINETUNING:
            return self.recipe == "pretrain"
        return setting.key == "data.val_split_fraction" or ".".join(setting.path[:2]) in _UNSUPPORTED

    def _check_conflicts(self, source: list[Setting], explicit: list[Setting]) -> None:
        cheating = next((setting for setting in source if setting.key in _CHEATING_KEYS and setting.value), None)
        if cheating:
            for setting in explicit:
                if setting.key == "optim.hint_method" and setting.value not in ("cheating", None):
                    raise cheating.error(f"{cheating.key} and hint_method {setting.value} ask for two hints. Keep one.")
        batch = next((setting for setting in explicit if setting.key == "train.global_batch_size"), None)
        if batch:
            if any(setting.key == "train.accumulation_steps" for setting in source):
                raise batch.error("train.global_batch_size and train.accumulation_steps both set the batch. Keep one.")
            self._accumulation.clear()


def _optimizer_options(name: str) -> dict[str, Any]:
    if name in ("AdamW", "torch.optim.AdamW"):
        return _LITGPT_ADAMW
    if name[:1].isupper() and "." not in name:
        return {"name": f"torch.optim.{name}"}
    name = {"exponentiated_gradient": "eg"}.get(name, name)
    values = _TRAINIT_OPTIMIZERS.get("adamw" if name == "adam" else name)
    if values:
        return {"name": name, "beta1": None, "beta2": None, "eps": None, "eps_root": None, **values}
    return {"name": name}


def _read_bool(setting: Setting) -> bool:
    if not isinstance(setting.value, bool):
        raise setting.error(f"{setting.key} is {setting.value!r}, but must be True or False.")
    return setting.value
