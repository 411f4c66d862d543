"""The checkpoints of the releases' runs. Their `file_rules` is 2 if 212bcfb started them, and else 1 or missing."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from args import DataArgs, FinetuneArgs, OptimArgs, RunArgs
from optimist.data.finetune.samples import Examples
from optimist.data.finetune.templates import PromptSettings
from optimist.data.pretrain.windows import TokenRange, Windows
from optimist.data.sampler import sources_of
from optimist.data.stages import first_keys
from optimist.data.training_data import TrainingData

Manifest = Mapping[str, Any]


def reading_version(manifest: Manifest) -> int:
    """The `READING_VERSION` with which the run read its data."""
    return manifest.get("file_rules", 1)


def reading_options(manifest: Manifest, folder: Path, args: RunArgs) -> dict[str, Any]:
    """A release took hh-rlhf's transcripts as plain text. DPO's stored reference fits no other reading."""
    if reading_version(manifest) > 2 or not (isinstance(args, FinetuneArgs) and args.trains_on_pairs()):
        return {}
    is_plain = PromptSettings.from_checkpoint(folder).by_kind == {"completion": "plain"}
    is_open = args.data.prompt_style == "auto" and not args.data.chat_template
    return {"data.prompt_style": "plain"} if is_plain and is_open else {}


def has_same_samples(manifest: Manifest, args: RunArgs, data: TrainingData) -> bool:
    """Whether it trained on these samples, which fc39351 hashed in another way. This reads all of them."""
    if reading_version(manifest) > 1:
        return False
    datasets: list[Any] = sources_of(data.train)
    weights = [weight for _, weight in args.data.mixture()]
    shares = [weight / sum(weights) for weight in weights]
    if all(isinstance(dataset, Examples) for dataset in datasets):
        corpus = _hash_examples(datasets, shares)
    elif all(isinstance(dataset, Windows) for dataset in datasets):
        corpus = " ".join([*(_hash_tokens(each.tokens) for each in datasets), *(f"{each:.12g}" for each in shares[1:])])
    else:
        return False
    return manifest["identity"]["corpus"] == (corpus if args.data.shuffle else f"{corpus} unshuffled")


def data_history(manifest: Manifest, saved_data: Mapping[str, Any]) -> dict[str, Any]:
    """A pretraining run had one stage. Its corpus's identity starts with a word for each of the corpora."""
    data = DataArgs(path=saved_data["path"])
    paths, weights = zip(*data.mixture(), strict=True)
    names = [
        name or " + ".join([path or ""] if not isinstance(path, list) else path)
        for name, path in zip(data.mixture_names(), paths, strict=True)
    ]
    keys = first_keys(len(names))
    corpora = zip(keys, names, manifest["identity"]["corpus"].split(), strict=False)
    return {
        "corpora": [{"key": key, "name": name, "fingerprint": content, "seen": 0.0} for key, name, content in corpora],
        "stages": [{"start": 0, "weights": list(zip(keys, weights, strict=True)), "taken": {}, "fraction": 0.0}],
    }


def _hash_tokens(tokens: TokenRange) -> str:
    digest = getattr(tokens.source, "digest", tokens.source.fingerprint)
    return f"{digest[:24]}:{len(tokens)}"


def _hash_examples(datasets: list[Examples], shares: list[float]) -> str:
    digest = hashlib.sha256(repr(shares).encode())
    for dataset in datasets:
        for ids, is_target, start, stop in dataset.samples:
            digest.update(b"%d " % (stop - start) + ids[start:stop].astype("<u4").tobytes())
            digest.update(is_target[start:stop].tobytes())
    return digest.hexdigest()[:24]


def optimizer_options(
    manifest: Manifest, optim: OptimArgs, own_betas: tuple[float, float] | None, decoupling: Mapping[str, bool]
) -> dict[str, Any]:
    """fc39351 gave a third-party class the betas 0.9 and 0.95, and left its weight decay coupled.

    Args:
        own_betas: What the class gets today, and `decoupling` likewise.
    """
    if reading_version(manifest) > 1 or own_betas is None:
        return {}
    init_args = optim.init_args or {}
    options: dict[str, Any] = {f"optim.init_args.{name}": False for name in decoupling if name not in init_args}
    for name, then, now in zip(("beta1", "beta2"), (0.9, 0.95), own_betas, strict=True):
        if then != now and getattr(optim, name) is None and "betas" not in init_args:
            options[f"optim.{name}"] = then
    return options
