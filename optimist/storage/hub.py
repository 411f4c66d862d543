"""Resolves a model or tokenizer name to a local folder, downloading from the Hugging Face Hub if needed."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from args import UsageError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_REVISION = re.compile(r"\w[\w.+=@-]*(/\w[\w.+=@-]*)*")  # it names a file in the cache, so no part may be ".."
_RENAMED = {name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")}
_RENAMED["distilgpt2"] = "distilbert/distilgpt2"


def _repository_id(name: str) -> str:
    return _RENAMED.get(name, name.removeprefix("checkpoints/"))  # litgpt's configs use this prefix


def _is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def split_revision(name: str) -> tuple[str, str | None]:
    """The two parts of `repository@revision`. An @ in the name of a local folder is part of that name."""
    if "@" not in name or _is_folder(name):
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision


def with_revision(name: str, revision: str | None) -> str:
    """`name@revision`, for a revision that was given as an option of its own."""
    if revision is None:
        return name
    repository, stated = split_revision(name)
    if _is_folder(repository):
        raise UsageError(f"revision: {repository} is a local folder, which has none. Leave it out.", "revision")
    if stated not in (None, revision):
        raise UsageError(f"revision is {revision}, but {name} names another. Keep one of the two.", "revision")
    return f"{repository}@{revision}"


def absolute_name(name: str) -> str:
    """A name that means the same from any working directory."""
    if _is_folder(name):
        return str(Path(name).expanduser().resolve())
    repository, revision = split_revision(name)
    return _repository_id(repository) + (f"@{revision}" if revision else "")


def pinned_name(name: str, folder: Path) -> str:
    """Like `absolute_name`, and it also outlasts a move of the branch. `folder` is what `locate` returned."""
    if _is_folder(name):
        return absolute_name(name)
    return f"{_repository_id(split_revision(name)[0])}@{folder.name}"  # a snapshot is named after its commit


def locate(name: str, files: Sequence[str], option: str, is_enough: Callable[[Path], bool] | None = None) -> Path:
    """The local folder `name`, or else a snapshot of `repository[@revision]` on the Hub.

    Args:
        files: Glob patterns for the repository's top-level files. Those that the cache lacks are downloaded.
        option: The option that gave the name, for messages.
        is_enough: Whether a snapshot that cannot be completed is still of use, with a warning.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise UsageError(f"{option}: {name} is a file. Name the folder that holds it.")
    stem, revision = split_revision(name)
    if stem and _is_folder(stem):
        raise UsageError(f"{option}: there is no folder {name}, and the local folder {stem} has no revisions.")
    repository = _repository_id(stem)
    if not _HUB_NAME.fullmatch(repository) or ("/" in repository and Path(repository).parent.is_dir()):
        raise UsageError(f"{option}: there is no folder {name}.")
    if revision is not None and not _REVISION.fullmatch(revision):
        raise UsageError(f"{option}: there is no folder {name}, and {revision!r} is not a branch, tag or commit.")

    from optimist.storage.hub_download import Download  # huggingface_hub is slow to import

    return Download(name, repository, revision or "main", files, option).run(is_enough)
