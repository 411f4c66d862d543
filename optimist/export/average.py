"""`optimist average`: the mean of several checkpoints' weights, computed one tensor at a time."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from args import UsageError
from optimist.causal_lm import WEIGHTS_FILE
from optimist.data.finetune.templates import PromptSettings
from optimist.data.tokenizer import Tokenizer, has_tokenizer
from optimist.errors import RunError
from optimist.model.loading.backends import LoadOptions
from optimist.model.loading.checkpoints import find_model
from optimist.model.loading.mapped import is_computed, on_disk
from optimist.model.loading.saved_model import SavedModel
from optimist.model.loading.starting_weights import is_from_scratch
from optimist.model.loading.state_dict import LazyStateDict, WeightSource
from optimist.model.loading.weight_files import save_for_torch
from optimist.storage import layout
from optimist.storage.publishing import check_target_folder, publishing
from optimist.utils import console
from optimist.utils.text import differences


def average_checkpoints(names: Sequence[str], target: Path, options: LoadOptions) -> None:
    """Adapters are merged first, since the mean of their factors is not the mean of their products."""
    check_target_folder(target)
    first = SavedModel(find_model(names[0], "checkpoint", options), options=options)
    if first.spec.backend != "factory":
        options = dataclasses.replace(options, backend=first.spec.backend)
    models = [first, *(SavedModel(find_model(name, "checkpoint", options), options=options) for name in names[1:])]
    for name, other in zip(names[1:], models[1:], strict=True):
        if problem := _difference(first, other):
            raise UsageError(f"{names[0]} and {name} cannot be averaged: {problem}.")
    weights = [model.merged_weights() for model in models]
    for each in weights[1:]:
        each.check_shapes(weights[0].shapes)
    try:
        with publishing(target) as staging:
            _save_files(first, staging)
            save_for_torch(_means(weights, staging), staging / WEIGHTS_FILE)
    except OSError as error:
        raise RunError(f"cannot write {target}: {error}. Nothing was left there.") from error
    console.say(f"Wrote the mean of {console.plural(len(names), 'checkpoint')} to {target}.")


def _difference(one: SavedModel, other: SavedModel) -> str | None:
    before, after = (each.spec.build(1, WeightSource()).identity() for each in (one, other))
    if before != after:
        return f"they are different models ({'; '.join(differences(before, after)[:5])})"
    tokenizers = {Tokenizer(each.folder).fingerprint for each in (one, other) if has_tokenizer(each.folder)}
    return "they have different tokenizers" if len(tokenizers) > 1 else None


def _means(weights: Sequence[LazyStateDict], scratch: Path) -> dict[str, Tensor]:
    means: dict[str, Tensor] = {}
    by_place: dict[tuple, Tensor] = {}  # so that tied tensors are stored once
    for name in weights[0].shapes:
        place, total = [], None
        for each in weights:
            tensor = each.read(name)
            place.append(name if is_computed(tensor) else (tensor.data_ptr(), tensor.shape))
            total = tensor.to(torch.float64, copy=True) if total is None else total.add_(tensor)
        assert total is not None
        if tuple(place) not in by_place:
            mean = total.div_(len(weights)).float() if tensor.is_floating_point() else tensor.clone()
            by_place[tuple(place)] = on_disk(mean, scratch)
        means[name] = by_place[tuple(place)]
    return means


def _save_files(saved: SavedModel, folder: Path) -> None:
    spec = saved.spec.with_origin(is_pretrained_here=True) if is_from_scratch(saved.folder) else saved.spec
    spec.build(1, WeightSource()).save_config(folder)
    if has_tokenizer(saved.folder):
        Tokenizer(saved.folder).save(folder)
    prompts = PromptSettings.from_checkpoint(saved.folder)
    if prompts.style or layout.manifest_of(saved.folder):  # without a style, a chat template would make it a chat model
        dataclasses.replace(prompts, style=prompts.style or "plain").save(folder)
