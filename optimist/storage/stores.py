"""Requests to an object store, through fsspec, with retries.

It uses only `info` and `ls` to look for files. fsspec's `exists`, `isfile`, `find` and `glob` take any error for a
missing file.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from args import UsageError
from optimist.errors import RunError
from optimist.utils.urls import hide_credentials_in, without_credentials

RETRY_SECONDS: tuple[float, ...] = (0.2, 1, 3, 10, 30, 60)
_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "LastModified",
    "last_modified",
    "mtime",
    "updated",
    "created",
)

Result = TypeVar("Result")


class Entry(NamedTuple):
    """A file or a folder. The version changes when the file does."""

    is_folder: bool
    size: int = 0
    version: str = ""


def retrying(action: Callable[[], Result], url: str) -> Result:
    """Each store's client has errors of its own for a lost connection, so all but the lasting ones are retried."""
    shown = without_credentials(url)
    for wait in (*RETRY_SECONDS, None):
        try:
            return action()
        except (FileNotFoundError, UsageError, RunError):
            raise
        except Exception as error:
            # The client's error may quote the URL, so it is not kept as the cause.
            cause = hide_credentials_in(str(error)) or type(error).__name__
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise UsageError(f"cannot access {shown}: {cause}. Check the credentials.") from None
            if wait is None:
                raise RunError(f"cannot reach {shown} in {len(RETRY_SECONDS) + 1} tries: {cause}") from None
        time.sleep(wait)
    raise AssertionError


def filesystem(url: str) -> tuple[Any, str]:
    """The file system, and the URL as its own path."""
    import fsspec

    def connect() -> tuple[Any, str]:
        try:
            return fsspec.core.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise UsageError(hide_credentials_in(f"cannot open {url}: {error}")) from None

    return retrying(connect, url)


def forget_listings(url: str) -> None:
    filesystem(url)[0].invalidate_cache()


def look_up(url: str) -> Entry | None:
    """None if there is nothing of that name."""
    system, path = filesystem(url)

    def ask() -> Entry:
        try:
            return _entry(system.info(path))
        except PermissionError:  # a policy for `folder/*` does not cover the folder's own name
            if list_folder(url):
                return Entry(is_folder=True)
            raise

    try:
        return retrying(ask, url)
    except FileNotFoundError:
        return None


def list_folder(url: str) -> dict[str, Entry]:
    """What is directly in it, by name. A missing folder is empty."""
    system, path = filesystem(url)
    try:
        found = retrying(lambda: system.ls(path, detail=True), url)
    except FileNotFoundError:
        return {}
    # Some tools store an empty object under a folder's own name.
    inside = [info for info in found if info["name"].strip("/") != path.strip("/")]
    return {info["name"].rstrip("/").rpartition("/")[2]: _entry(info) for info in inside}


def read_range(url: str, start: int, stop: int) -> tuple[bytes, str | None]:
    """One attempt. It also returns the version that the bytes are from, if the store says."""
    from fsspec.asyn import sync

    system, path = filesystem(url)
    if not hasattr(system, "call_s3"):
        return system.cat_file(path, start=start, end=stop), None
    bucket, key, version_id = system.split_path(path)
    options = system.req_kw | ({"VersionId": version_id} if version_id else {})
    reply = system.call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **options)
    return sync(system.loop, reply["Body"].read), reply.get("ETag")


def _entry(info: dict[str, Any]) -> Entry:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    return Entry(info["type"] == "directory", info.get("size") or 0, str(version))
