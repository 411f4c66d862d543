"""A run directory's copy at a URL: uploading to it, and restoring a run from it. It does not import torch."""

import re
import shutil
from pathlib import Path

from args import RunArgs, UsageError
from optimist import console, files, remote

MANIFEST_FILE = "checkpoint.json"
RUN_FILES = ("config.yaml", "metrics.jsonl", "events.jsonl")
RESTORED_CHECKPOINTS = 2  # a damaged one then has another to fall back on


class Mirror:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.system, self.root = remote.filesystem(self.url)

    def checkpoints(self) -> dict[str, list[str]]:
        """The files of each complete checkpoint, by its folder's name."""
        self.system.invalidate_cache()
        folders: dict[str, list[str]] = {}
        for path in remote.retrying(lambda: self.system.find(self.root), self.url):
            if match := re.fullmatch(r"(\w[\w-]*)/([^/\\]+)", path.removeprefix(f"{self.root}/")):
                folders.setdefault(match[1], []).append(match[2])
        return {name: names for name, names in sorted(folders.items()) if MANIFEST_FILE in names}

    def upload(self, snapshot: Path, name: str) -> None:
        """A checkpoint, and the run's files beside it. The manifest goes last, since it marks it as complete."""
        self.remove(name)
        remote.retrying(lambda: self.system.makedirs(f"{self.root}/{name}", exist_ok=True), self.url)
        for path in sorted(filter(Path.is_file, snapshot.rglob("*")), key=lambda path: path.name == MANIFEST_FILE):
            target = f"{self.root}/{path.relative_to(snapshot).as_posix()}"
            remote.retrying(lambda: self.system.put_file(str(path), target), self.url)  # noqa: B023

    def remove(self, name: str) -> None:
        for path in (f"{self.root}/{name}/{MANIFEST_FILE}", f"{self.root}/{name}"):
            if remote.retrying(lambda: self.system.exists(path), self.url):  # noqa: B023
                remote.retrying(lambda: self.system.rm(path, recursive=True), self.url)  # noqa: B023

    def download(self, name: str, target: Path) -> None:
        remote.retrying(lambda: self.system.get_file(f"{self.root}/{name}", str(target)), self.url)


def restore_from_mirror(args: RunArgs) -> bool:
    """Fills a run directory that has no checkpoint, if the run is to resume. Returns whether it has one now."""
    if not (args.mirror and args.out_dir and args.resume in (True, "auto")):
        return False
    run_dir, mirror = Path(args.out_dir).expanduser(), Mirror(args.mirror)
    if _has_checkpoint(run_dir) or not (stored := mirror.checkpoints()):
        return _has_checkpoint(run_dir)
    older = [name for name in stored if name.startswith("step-")][:-RESTORED_CHECKPOINTS]
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        with files.locked(run_dir / ".restoring"):  # the ranks of a machine start together
            if not _has_checkpoint(run_dir):
                console.say(f"Restoring the run from {mirror.url}")
                _restore(mirror, {name: names for name, names in stored.items() if name not in older}, run_dir)
    except OSError as error:
        raise UsageError(f"cannot restore {run_dir} from {mirror.url}: {error}") from error
    return True


def _restore(mirror: Mirror, checkpoints: dict[str, list[str]], run_dir: Path) -> None:
    for name in RUN_FILES:
        mirror.download(name, run_dir / name)
    # The newest step appears first, so that a kill cannot leave only older ones.
    staging = run_dir / ".restored"
    with files.staged_folder(staging) as folder:
        for name, names in checkpoints.items():
            (folder / name).mkdir()
            for file in names:
                mirror.download(f"{name}/{file}", folder / name / file)
    for name in reversed(checkpoints):
        shutil.rmtree(run_dir / name, ignore_errors=True)
        (staging / name).rename(run_dir / name)
    staging.rmdir()


def _has_checkpoint(run_dir: Path) -> bool:
    return any(run_dir.glob(f"[!.]*/{MANIFEST_FILE}"))
