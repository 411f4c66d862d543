"""Files on a web server. It sends only GET requests, since a signed URL is valid for one method."""

import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from args import UsageError
from optimist.storage.stores import Entry, retrying
from optimist.utils import files
from optimist.utils.urls import hide_credentials_in, without_credentials

TIMEOUT_SECONDS = 60
_PASSING_CLIENT_ERRORS = (408, 425, 429)

_downloads: dict[str, tuple[IO[bytes], Entry]] = {}
"""The files that had to be fetched whole, by URL."""


def look_up(url: str) -> Entry | None:
    """None if there is no such file."""

    def ask() -> Entry:
        with _get(url, 0, 1) as reply:
            if reply.status_code == 416:  # it has no first byte
                return Entry(is_folder=False)
            _refuse_a_page(url, reply)
            size = reply.headers.get("Content-Range", "").rpartition("/")[2] or reply.headers.get("Content-Length", "")
            if size.isdigit() and _version(reply) and "Content-Encoding" not in reply.headers:
                entry = Entry(False, int(size), _version(reply))
                if url in _downloads and _downloads[url][1] != entry:
                    del _downloads[url]
                return entry
        with _get(url) as reply:  # only its content can tell whether the cache has it
            return _download(url, reply, by_content=True)

    try:
        return retrying(ask, url)
    except FileNotFoundError:
        return None


def read_range(url: str, start: int, stop: int) -> tuple[bytes, str | None]:
    """One attempt. It also returns the version that the bytes are from."""
    if url not in _downloads:
        with _get(url, start, stop) as reply:
            if reply.status_code != 200:
                return reply.read(), _version(reply)
            _download(url, reply)  # the server ignores ranges
    file, entry = _downloads[url]
    return os.pread(file.fileno(), stop - start, start), entry.version


def _download(url: str, reply: Any, by_content: bool = False) -> Entry:
    files.cache_root().mkdir(parents=True, exist_ok=True)
    file = tempfile.TemporaryFile(dir=files.cache_root())  # noqa: SIM115
    digest = hashlib.sha256()
    for block in reply.iter_bytes():
        file.write(block)
        digest.update(block)
    file.flush()
    entry = Entry(False, file.tell(), digest.hexdigest() if by_content else _version(reply))
    _downloads[url] = file, entry
    return entry


def _version(reply: Any) -> str:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified") or ""


def _refuse_a_page(url: str, reply: Any) -> None:
    """A login form, a folder's index or a file's preview would otherwise be trained on."""
    if not reply.headers.get("Content-Type", "").startswith("text/html"):
        return
    is_named_html = url.partition("?")[0].endswith((".html", ".htm"))
    if not is_named_html and _starts_like_html(url):
        raise UsageError(f"{without_credentials(url)} is a web page, not a data file. Give the link to the raw file.")


def _starts_like_html(url: str) -> bool:
    """Some servers call everything HTML."""
    with _get(url, 0, 1024) as reply:
        return next(reply.iter_bytes(1024), b"").lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")


@contextmanager
def _get(url: str, start: int = 0, stop: int | None = None) -> Iterator[Any]:
    headers = {"Range": f"bytes={start}-{stop - 1}"} if stop else {}
    with _client(os.getpid()).stream("GET", url, headers=headers) as reply:
        status = reply.status_code
        answer = f"the server answered {status} {reply.reason_phrase}"
        if status in (404, 410):
            raise FileNotFoundError(answer)
        if status >= 500 or status in _PASSING_CLIENT_ERRORS:
            raise OSError(answer)
        if status not in (200, 206, 416):
            raise PermissionError(f"{answer}, as it does once a signed URL has expired")
        yield reply


@functools.cache
def _client(process: int) -> Any:
    """One for each process, since a forked worker must not share its parent's connections."""
    import httpx

    logging.getLogger("httpx").addFilter(_hide_credentials)  # it logs each URL
    return httpx.Client(headers={"Accept-Encoding": "identity"}, follow_redirects=True, timeout=TIMEOUT_SECONDS)


def _hide_credentials(record: logging.LogRecord) -> bool:
    record.msg = hide_credentials_in(record.getMessage())
    record.args = None
    return True
