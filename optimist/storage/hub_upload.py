"""`export --push`: uploads an export to the Hugging Face Hub, in one commit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from args import UsageError
from optimist.errors import RunError, one_line
from optimist.storage import layout
from optimist.storage.publishing import is_model_file
from optimist.utils import console


class Repository:
    """Unless it may be `public`, it is created as private, and refused if it exists and is not."""

    def __init__(self, name: str, public: bool) -> None:
        from huggingface_hub import HfApi

        self.name = name
        self.public = public
        self.api = HfApi()

    def check(self) -> None:
        """Before the export, which may take long. It creates nothing."""
        from huggingface_hub import errors, utils

        try:
            utils.validate_repo_id(self.name)
        except errors.HFValidationError as error:
            raise UsageError(f"--push takes a name such as you/model: {one_line(error)}") from error
        if not utils.get_token():
            raise UsageError("--push needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        with self._asking("Nothing was exported."):
            user = self.api.whoami()["name"]
            self.name = self.name if "/" in self.name else f"{user}/{self.name}"
            if self.api.repo_exists(self.name):
                self._info()

    def upload(self, paths: Mapping[str, Path]) -> None:
        """By their names there. An earlier model's files would confuse a loader, so they stay only in its history."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        with self._asking(f"The export is in {next(iter(paths.values())).parent}, and `hf upload` can send it."):
            self.api.create_repo(self.name, private=not self.public, exist_ok=True)
            info = self._info()
            is_a_folder = not any(name.endswith(".gguf") for name in paths)
            others = [file.rfilename for file in info.siblings or () if is_a_folder and file.rfilename not in paths]
            stale = [
                name for name in others if "/" not in name and (is_model_file(name) or layout.weights_among([name]))
            ]
            operations: list[Any] = [CommitOperationDelete(name) for name in stale if not name.endswith(".gguf")]
            operations += [CommitOperationAdd(name, path) for name, path in paths.items()]
            self.api.create_commit(self.name, operations, commit_message="Upload a model that Optimist exported")
        console.say(
            f"Uploaded it to the {'private' if info.private else 'public'} repository {self.api.endpoint}/{self.name}."
        )

    def _info(self) -> Any:
        info = self.api.model_info(self.name)
        if not (info.private or self.public):
            raise UsageError(f"{self.name} exists, and is public. To publish the model there, add --public.")
        return info

    @contextmanager
    def _asking(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:  # huggingface_hub, httpx and xet each have their own
            raise RunError(f"cannot push to {self.name}: {one_line(error)}. {consequence}") from error
