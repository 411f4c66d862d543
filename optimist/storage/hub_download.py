"""Completes a snapshot in huggingface_hub's cache, and explains why when it cannot.

`snapshot_download` is not used: when the Hub refuses, it returns whatever the cache holds, however little. Here the
list of a commit's files is stored beside its snapshot, so that a whole snapshot is recognized without the network.
"""

import errno
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import httpx
from huggingface_hub import HfApi, ModelInfo, constants, errors, hf_hub_download

from args import UsageError
from optimist.errors import RunError
from optimist.storage.layout import TEMPLATES_FOLDER
from optimist.utils import console
from optimist.utils.files import write_atomically

_COMMIT = re.compile(r"[0-9a-f]{40}")
_DROPPED = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)
# The last is a page in place of the API's answer, as from a network's login portal.
_UNREACHABLE = (httpx.TransportError, errors.OfflineModeIsEnabled, json.JSONDecodeError)

_warned_of: set[Path] = set()


class Download:
    """The files of one revision that match `patterns`. `name` and `option` are the user's words, for messages."""

    def __init__(self, name: str, repository: str, revision: str, patterns: Sequence[str], option: str) -> None:
        self.name = name
        self.repository = repository
        self.revision = revision
        self.patterns = patterns
        self.option = option
        self.cache = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repository.replace('/', '--')}"
        self.ref = self.cache / "refs" / revision

    def run(self, is_enough: Callable[[Path], bool] | None) -> Path:
        """A branch stays at the commit that the cache has for it, so that a model's files are all of one commit."""
        commit = self._cached_commit()
        if commit and self._missing(commit) == []:
            return self._snapshot(commit)
        try:
            return self._fetch(commit)
        # hf_xet, which transfers large files, raises RuntimeError.
        except (OSError, httpx.HTTPError, ValueError, RuntimeError) as error:
            cause = _root_cause(error)
            if commit and self._may_use_as_it_is(commit, cause, is_enough):
                self._warn_of_partial(commit, cause)
                return self._snapshot(commit)
            raise self._explain(cause, commit) from error

    def _snapshot(self, commit: str) -> Path:
        return self.cache / "snapshots" / commit

    def _listing(self, commit: str) -> Path:
        return self.cache / ".optimist" / f"{commit}.json"

    def _cached_commit(self) -> str | None:
        with suppress(OSError, ValueError):
            commit = self.revision if _COMMIT.fullmatch(self.revision) else self.ref.read_text("ascii").strip()
            if _COMMIT.fullmatch(commit) and self._snapshot(commit).is_dir():
                return commit
        return None

    def _missing(self, commit: str) -> list[str] | None:
        """The wanted files that the snapshot lacks, or None if the commit's files were never listed."""
        try:
            return self._absent(commit, json.loads(self._listing(commit).read_text("utf-8")))
        except (OSError, ValueError):
            return None

    def _absent(self, commit: str, names: list[str]) -> list[str]:
        wanted = [name for name in names if any(fnmatchcase(name, pattern) for pattern in self.patterns)]
        return [name for name in wanted if not (self._snapshot(commit) / name).is_file()]

    def _fetch(self, cached_commit: str | None) -> Path:
        if cached_commit and cached_commit != self.revision:
            with suppress(errors.RevisionNotFoundError):  # the branch's history was rewritten
                return self._fetch_revision(cached_commit)
        snapshot = self._fetch_revision(self.revision)
        if snapshot.name != self.revision:
            _remember(self.ref, snapshot.name)
        return snapshot

    def _fetch_revision(self, revision: str) -> Path:
        if constants.HF_HUB_OFFLINE:
            raise errors.OfflineModeIsEnabled("HF_HUB_OFFLINE is set")
        api = HfApi()
        info = self._describe(api, revision)
        commit = str(info.sha)
        paths = [file.rfilename for file in info.siblings or []]
        paths = paths or api.list_repo_files(self.repository, revision=commit)  # some mirrors leave them out
        names = sorted(path for path in paths if "/" not in path.removeprefix(f"{TEMPLATES_FOLDER}/"))
        _remember(self._listing(commit), json.dumps(names))
        for name in self._absent(commit, names):
            hf_hub_download(self.repository, name, revision=commit)
        self._snapshot(commit).mkdir(parents=True, exist_ok=True)  # no file may have matched
        return self._snapshot(commit)

    def _describe(self, api: HfApi, revision: str) -> ModelInfo:
        describe = partial(api.model_info, self.repository, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        try:
            return describe(revision=revision)
        except errors.HfHubHTTPError as error:  # some mirrors describe only the main branch, and not its commit
            if _status(error) != 404 or not _COMMIT.fullmatch(revision):
                raise
            info = describe(revision="main")
            if info.sha == revision:
                return info
            raise errors.RevisionNotFoundError(str(error), response=error.response) from error

    def _may_use_as_it_is(self, commit: str, cause: BaseException, is_enough: Callable[[Path], bool] | None) -> bool:
        may_be_whole = self._missing(commit) is None
        looks_enough = is_enough is not None and is_enough(self._snapshot(commit))
        if isinstance(cause, _UNREACHABLE):
            return may_be_whole or looks_enough
        # A private or deleted repository, which another program downloaded while it could.
        return _status(cause) in (401, 403, 404) and may_be_whole and looks_enough

    def _warn_of_partial(self, commit: str, cause: BaseException) -> None:
        if self._snapshot(commit) in _warned_of:
            return
        _warned_of.add(self._snapshot(commit))
        missing = self._missing(commit)
        state = f"lacks {_some(missing)}" if missing else "may lack files"
        reason = f"refused it ({_status(cause)})" if _status(cause) else f"is unreachable ({_first_line(cause)})"
        console.warn(f"using the cached copy of {self.name}, which {state}: Hugging Face {reason}.")

    def _explain(self, cause: BaseException, commit: str | None) -> UsageError | RunError:
        """A `RunError` where the same command may work later, and a `UsageError` where the user must act."""
        name = self.name
        repository = self.repository
        status = _status(cause)
        missing = self._missing(commit) if commit else None
        if status and (status == 429 or status >= 500):
            state = "is limiting requests" if status == 429 else "is down"
            problem = f"cannot download {name}: Hugging Face {state} ({status}). Try again later."
            if status == 429:
                problem += " The limit is higher with an HF_TOKEN."
            if commit and missing is None:
                problem += " HF_HUB_OFFLINE=1 uses the cached copy, which may lack files."
            return RunError(f"{self.option}: {problem}")
        if isinstance(cause, _DROPPED):
            return RunError(f"{self.option}: the connection to Hugging Face dropped while fetching {name}. Try again.")

        if isinstance(cause, errors.GatedRepoError):
            problem = f"{repository} is gated. Accept its terms on huggingface.co and set HF_TOKEN."
        elif isinstance(cause, errors.RevisionNotFoundError):
            problem = f"{repository} has no branch, tag or commit {self.revision}. Its page on Hugging Face lists them."
        elif isinstance(cause, errors.RemoteEntryNotFoundError):
            problem = f"Hugging Face lists {cause.response.url}, but does not supply it. Check HF_ENDPOINT."
        elif isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
            problem = f"{name} is neither a folder nor a model on Hugging Face. A private one needs HF_TOKEN."
        elif status in (401, 403):
            problem = f"{name} is not a folder, and Hugging Face refused it ({status}). Check HF_TOKEN and any proxy."
        elif isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            problem = f"cannot store {repository}: {cause}. Set HF_HOME to download elsewhere."
        elif isinstance(cause, _UNREACHABLE):
            state = f"the cached copy of {name} lacks {_some(missing)}" if missing else f"{name} is not a folder"
            problem = f"{state}, and Hugging Face is unreachable: {_first_line(cause)}"
        else:
            return RunError(f"{self.option}: the download of {name} failed: {_first_line(cause)}")
        return UsageError(f"{self.option}: {problem}")


def _remember(path: Path, text: str) -> None:
    with suppress(OSError):  # the cache may be read-only, or another rank may be writing the same text
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)


def _root_cause(error: BaseException) -> BaseException:
    """huggingface_hub reports most failures to get a file as that file's absence from the cache."""
    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
