"""Resolves a model or tokenizer name to a local folder, downloading from the Hugging Face Hub if needed."""

import errno
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from args import UsageError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_RENAMED = {name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")}
_RENAMED["distilgpt2"] = "distilbert/distilgpt2"


def _repository_id(name: str) -> str:
    return _RENAMED.get(name, name.removeprefix("checkpoints/"))  # litgpt's configs use this prefix


def absolute_name(name: str) -> str:
    """A name that means the same from any working directory."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else _repository_id(name)


def locate(name: str, files: Sequence[str], option: str, is_enough: Callable[[Path], bool] | None = None) -> Path:
    """The local folder `name`, or else a Hub download of `files`. A cached download is reused if it `is_enough`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise UsageError(f"{option}: {name} is a file. Name the folder that holds it.")
    repository = _repository_id(name)
    if not _HUB_NAME.fullmatch(repository) or ("/" in repository and Path(repository).parent.is_dir()):
        raise UsageError(f"{option}: there is no folder {name}.")

    import httpx
    from huggingface_hub import errors, snapshot_download

    cached = None
    with suppress(OSError, errors.HFValidationError):
        cached = Path(snapshot_download(repository, local_files_only=True))
    if cached and is_enough and is_enough(cached):
        return cached
    try:
        return Path(snapshot_download(repository, allow_patterns=list(files)))
    except (OSError, httpx.HTTPError, errors.HFValidationError) as error:
        if cached and isinstance(error, httpx.TransportError):  # a proxy's refusal, or a dropped connection
            return cached
        # With nothing cached, huggingface_hub reports every refusal as a connection error.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            problem = f"{repository} is gated. Accept its terms on huggingface.co and set HF_TOKEN."
        elif isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
            problem = f"{name} is neither a folder nor a model on Hugging Face. A private one needs HF_TOKEN."
        elif status in (401, 403):
            problem = f"{name} is not a folder, and Hugging Face refused it ({status}). Check HF_TOKEN and any proxy."
        elif isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            problem = f"cannot store {repository}: {cause}. Set HF_HOME to download elsewhere."
        else:
            reason = str(cause).strip().partition("\n")[0]
            problem = f"{name} is not a folder, and Hugging Face is unreachable: {reason}"
        raise UsageError(f"{option}: {problem}") from error
