"""Finds what a user named by folder or by Hugging Face name."""

import re
from collections.abc import Sequence
from pathlib import Path

from args import UsageError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_RENAMED = {name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")}


def locate(name: str, files: Sequence[str], option: str) -> Path:
    """The folder of that name, or else a download of those `files` from the Hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise UsageError(f"{option}: {name} is a file. Name the folder that holds it.")
    # litgpt keeps its downloads under checkpoints/, and its configs name them so.
    repository = _RENAMED.get(name, name.removeprefix("checkpoints/"))
    if not _HUB_NAME.fullmatch(repository) or ("/" in repository and Path(repository).parent.is_dir()):
        raise UsageError(f"{option}: there is no folder {name}.")

    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=list(files)))
    except errors.GatedRepoError as error:
        problem = f"{repository} is gated. Accept its terms on huggingface.co and set HF_TOKEN"
        raise UsageError(f"{option}: {problem}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UsageError(f"{option}: {name} is neither a folder nor a model on Hugging Face.") from error
    except (OSError, errors.HfHubHTTPError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UsageError(f"{option}: {name} is no folder, and Hugging Face did not supply it: {reason}") from error
