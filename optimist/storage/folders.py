"""The same few operations on a folder of this machine and on one in an object store.

Names are relative to the folder. Only `ownership.py` may call the operations that change anything.
"""

import filecmp
import os
import shutil
from contextlib import suppress
from pathlib import Path

from optimist.storage import stores
from optimist.utils import files, urls

STAGING_SUFFIX = ".optimist.partial"


def staging_name(name: str) -> str:
    return f".{name}{STAGING_SUFFIX}"


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def list(self, name: str = "") -> dict[str, bool]:
        """Whether each entry is a folder. A link counts as a file, so that nothing is deleted through one."""
        if name and (self.path / name).is_symlink():
            return {}
        try:
            with os.scandir(self.path / name) as entries:
                return {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def sizes(self, name: str) -> dict[str, int]:
        """Of the files in a subfolder."""
        return {entry: (self.path / name / entry).lstat().st_size for entry in self.list(name)}

    def read(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def download(self, name: str, target: Path) -> None:
        shutil.copyfile(self.path / name, target)

    def write(self, name: str, content: bytes) -> None:
        """Atomically."""
        self.path.mkdir(parents=True, exist_ok=True)
        staging = self.path / staging_name(name)
        staging.write_bytes(content)
        files.sync(staging)
        staging.replace(self.path / name)

    def upload(self, source: Path, name: str) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, self.path / name)
        files.sync(self.path / name)

    def begin_move(self, source: str, target: str) -> None:
        """The file is then at the target, and where that costs nothing, still at the source."""
        old, new = self.path / source, self.path / target
        if not os.path.lexists(old) or (new.exists() and filecmp.cmp(old, new, shallow=False)):
            return  # an earlier attempt got this far
        new.parent.mkdir(parents=True, exist_ok=True)
        files.link_without_replacing(old, new)

    def delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def delete_if_empty(self, name: str) -> None:
        with suppress(OSError):
            (self.path / name).rmdir()


class RemoteFolder:
    def __init__(self, url: str) -> None:
        self.address, self.query = urls.split_query(url)
        self.system, self.root = stores.filesystem(url)
        self.root = self.root.rstrip("/")

    def __str__(self) -> str:
        return urls.without_credentials(self._url(""))

    def list(self, name: str = "") -> dict[str, bool]:
        self.system.invalidate_cache()
        return {entry: found.is_folder for entry, found in stores.list_folder(self._url(name)).items()}

    def sizes(self, name: str) -> dict[str, int]:
        self.system.invalidate_cache()
        return {entry: found.size for entry, found in stores.list_folder(self._url(name)).items()}

    def read(self, name: str) -> bytes | None:
        self.system.invalidate_cache()
        with suppress(FileNotFoundError):
            return self._request("cat_file", name)
        return None

    def download(self, name: str, target: Path) -> None:
        self._request("get_file", name, str(target))

    def write(self, name: str, content: bytes) -> None:
        self._make_parent(name)
        self._request("pipe_file", name, content)

    def upload(self, source: Path, name: str) -> None:
        self._make_parent(name)
        stores.retrying(lambda: self.system.put_file(str(source), f"{self.root}/{name}"), self._url(name))

    def begin_move(self, source: str, target: str) -> None:
        self._make_parent(target)
        with suppress(FileNotFoundError):  # an earlier attempt has moved it
            self._request("cp_file", source, f"{self.root}/{target}")

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._request("rm_file", name)

    def delete_if_empty(self, name: str) -> None:
        """An object store has no empty folders."""

    def _make_parent(self, name: str) -> None:
        parent = f"{self.root}/{name}".rpartition("/")[0]
        stores.retrying(lambda: self.system.makedirs(parent, exist_ok=True), self._url(name))

    def _request(self, method: str, name: str, *arguments: object) -> bytes:
        return stores.retrying(lambda: getattr(self.system, method)(f"{self.root}/{name}", *arguments), self._url(name))

    def _url(self, name: str) -> str:
        return f"{self.address.rstrip('/')}/{name}".rstrip("/") + (f"?{self.query}" if self.query else "")


Folder = LocalFolder | RemoteFolder


def open_folder(location: str) -> Folder:
    if urls.is_url(location):
        return RemoteFolder(location)
    return LocalFolder(Path(location.removeprefix("file://")).expanduser())


def files_under(folder: Folder, name: str) -> list[str]:
    """Every file at any depth in a subfolder."""
    found = []
    for entry, is_folder in sorted(folder.list(name).items()):
        found += [f"{entry}/{file}" for file in files_under(folder, f"{name}/{entry}")] if is_folder else [entry]
    return found
