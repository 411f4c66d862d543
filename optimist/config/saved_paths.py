"""Makes the paths in a run's saved config mean what they meant, from any working directory and after a move or copy."""

import dataclasses
import glob
import os
from pathlib import Path
from typing import Any

from optimist.config.sources import Setting
from optimist.storage import layout
from optimist.utils import urls

# Code is named again at each launch, and a resumed run does not look for its starting weights by name.
_PATH_OPTIONS = {"data.path", "data.val_path", "data.cache_dir", "data.chat_template"}
_PATH_OPTIONS |= {"tokenizer_dir", "objective.teacher"}
_DEFAULT_OUT_DIR = "out/RECIPE/TIME"


def without_saved_mirror(source: list[Setting]) -> list[Setting]:
    """A run's config that is used for another run must not restore from, or write to, the first one's mirror."""
    return [setting for setting in source if not (setting.key == "mirror" and _run_of_config(setting.file))]


def _run_of_config(config: Path | None) -> Path | None:
    if config is None or config.name != layout.CONFIG_FILE:
        return None
    return config.parent if layout.is_run_directory(config.parent) else layout.run_of(config.parent)


def with_run_of_config(sources: list[list[Setting]]) -> list[list[Setting]]:
    """`--config RUN/config.yaml` resumes RUN, whatever folder the file names. A new run takes the file as it is."""
    last = {setting.key: setting for source in sources for setting in source if setting.key in ("out_dir", "resume")}
    config = last["out_dir"].file if "out_dir" in last else None
    resume = last.get("resume")
    run = _run_of_config(config)
    if run is None or resume is None or not resume.value:
        return sources
    names_a_checkpoint = resume.value not in (True, "auto")
    if names_a_checkpoint and resume.file != config and last["out_dir"].value is None:
        return sources

    changes: dict[str, Any] = {"out_dir": str(run)}
    if layout.checkpoint_folders(run):  # the branch or the return to an earlier step that the file asks for is done
        changes |= {"fresh_optimizer": False, **({"resume": True} if names_a_checkpoint else {})}

    def updated(setting: Setting) -> Setting:
        return _with_value(setting, changes[setting.key]) if setting.key in changes else setting

    return [
        with_original_paths(list(map(updated, source)), run) if any(each.file == config for each in source) else source
        for source in sources
    ]


def with_original_paths(settings: list[Setting], folder: Path) -> list[Setting]:
    """`folder` is the run, or the checkpoint, whose config they are. A path changes only if it has to."""
    out_dir = next((setting.value for setting in settings if setting.key == "out_dir"), None)
    checkpoint = next(iter(layout.checkpoint_folders(folder)), folder)
    run = layout.run_of(checkpoint) or checkpoint.resolve().parent
    launch = layout.manifest_of(checkpoint).get("launch")
    roots = _working_directories(run, launch, str(out_dir or _DEFAULT_OUT_DIR))

    def found(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(found, value))
        if isinstance(value, dict) and "path" in value:  # a mixture's entry, whose metrics are named after its path
            path = found(value["path"])
            name = value["path"] if isinstance(value["path"], str) else " + ".join(value["path"])
            return value if path == value["path"] else {"name": name, **value, "path": path}
        if not isinstance(value, str) or urls.is_url(value) or value.startswith(("~", "file://")):
            return value
        if os.path.isabs(value):
            moved = _moved_along(value, run, launch) if launch and not _exists(run, value) else value
            return moved if _exists(run, moved) else value
        root = next((root for root in roots if _exists(root, value)), Path.cwd())
        return value if root == Path.cwd() else os.path.join(root, value)

    def anchored(setting: Setting) -> Setting:
        if ".".join(setting.path[:2]) not in _PATH_OPTIONS or found(setting.value) == setting.value:
            return setting
        return _with_value(setting, found(setting.value))

    return list(map(anchored, settings))


def _working_directories(run: Path, launch: dict[str, str] | None, out_dir: str) -> list[Path]:
    """Where relative paths may start from, the likeliest first."""
    if launch is None:  # a release stored only the run's path as it was typed
        return [Path.cwd(), *run.parents[len(Path(out_dir).parts) - 1 :][:1]]
    then = Path(launch["working_directory"])
    return [then] if then == Path.cwd() else [Path(_moved_along(str(then), run, launch)), then]


def _moved_along(path: str, run: Path, launch: dict[str, str]) -> str:
    """Where it is if it has moved together with the run."""
    return os.path.normpath(run / os.path.relpath(path, launch["run_directory"]))


def _exists(root: Path, name: str) -> bool:
    """As a file or a folder, a glob, each rank's path, or the prefix of Megatron's two files."""
    if (root / name).exists() or (root / f"{name}.bin").exists():
        return True
    return next(glob.iglob(name.replace("{rank}", "*"), root_dir=root, recursive=True), None) is not None


def _with_value(setting: Setting, value: Any) -> Setting:
    return dataclasses.replace(setting, value=value, text=value if isinstance(value, str) else None)
