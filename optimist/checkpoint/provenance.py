"""The code that made a run: copies and hashes of the user's files, package versions and git commits."""

import ast
import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import json
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from args import RunArgs, UsageError
from optimist._version import __version__
from optimist.checkpoint.run_dir import RunDirectory
from optimist.storage.layout import CODE_FOLDER, PROVENANCE_FILE

_PACKAGES = ("torch", "lightning", "litgpt", "transformers", "peft", "tokenizers", "numpy")
_OWN_MODULES = ("torch", "bitsandbytes", "optim", "optimist", "args", "pretrain", "finetune")

Code = dict[str, dict[Path, bytes]]
"""For each option that names code, the content of its files."""


def source_files(named: Any) -> dict[Path, bytes]:
    """The modules that define a class, its bases or a function, and the user's own modules that those import."""
    named = getattr(named, "func", named)  # a functools.partial
    pending = [inspect.getmodule(each) for each in getattr(named, "__mro__", [named])]
    found: dict[Path, bytes] = {}
    while pending:
        module = pending.pop(0)
        if module is None or module.__name__.partition(".")[0] in (*_OWN_MODULES, *sys.stdlib_module_names):
            continue
        path = Path(getattr(module, "__file__", None) or "")
        if path.suffix == ".py" and path.is_file() and path not in found:
            found[path] = path.read_bytes()
            if not _is_installed(module):
                imported = (sys.modules.get(name) for name in _imported_names(found[path], module.__package__))
                pending += [each for each in imported if each and not _is_installed(each)]
    return found


def _imported_names(source: bytes, package: str | None) -> Iterator[str]:
    """Of what its top-level code imports. An import inside a function may not have run yet."""
    pending: list[ast.AST] = [ast.parse(source)]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (name, *(f"{name}.{alias.name}" for alias in node.names))
        elif not isinstance(node, ast.FunctionDef | ast.Lambda):
            pending += ast.iter_child_nodes(node)


def read_code(references: dict[str, str], load: Callable[[str], Any]) -> Code:
    code = {}
    for option, reference in references.items():
        named = Path(reference.rpartition(":")[0]).expanduser()  # it may only import what it offers
        own = {named.resolve(): named.read_bytes()} if named.suffix == ".py" else {}
        code[option] = own | source_files(load(reference))
    return {option: found for option, found in code.items() if found}


def code_hashes(code: Code) -> dict[str, list[str]]:
    """As a checkpoint stores them. They do not depend on where the files are."""
    return {option: sorted(map(_sha256, found.values())) for option, found in code.items()}


def check_code(run_dir: RunDirectory, args: RunArgs, code: Code) -> list[str]:
    """Refuses to resume with edited code unless that is allowed. Returns a phrase for each change."""
    before = run_dir.checkpoint.manifest.get("code", {}) if run_dir.checkpoint else {}
    changes = []
    for option, hashes in code_hashes(code).items():
        if before.get(option, hashes) == hashes or (args.fresh_optimizer and option.startswith("optim.")):
            continue
        edited = [str(path) for path, content in code[option].items() if _sha256(content) not in before[option]]
        changes.append(f"the code of {option} ({', '.join(edited) or 'an import was removed'})")
    if changes and not args.allow_code_change:
        raise UsageError(
            f"cannot resume: {' and '.join(changes)} has changed since the checkpoint. The run's {CODE_FOLDER}/ folder "
            "has the files as they were. To go on with the edited code, set --allow_code_change true."
        )
    return changes


def record_provenance(run_dir: RunDirectory, step: int, code: Code) -> None:
    """Adds a line for this launch, and a copy of each version of each file."""
    described: dict[str, list[dict[str, Any]]] = {}
    for option, found in code.items():
        for path, content in found.items():
            copy = Path(CODE_FOLDER, _sha256(content)[:12], path.name)
            if not (run_dir.path / copy).exists():
                with run_dir.owner.staging(CODE_FOLDER) as staging:
                    (staging / copy.name).write_bytes(content)
                    run_dir.owner.install_files(staging, copy.parent.as_posix(), [copy.name])
            entry = {"path": str(path), "sha256": _sha256(content), "copy": str(copy), "git": git_state(path.parent)}
            described.setdefault(option, []).append(entry)
    paths = [path for found in code.values() for path in found]
    line = {
        "step": step,
        "python": platform.python_version(),
        "packages": {"optimist": __version__, **_versions(_PACKAGES), **_versions(_distributions_of(paths))},
        "git": {"working_directory": git_state(Path.cwd()), "optimist": _own_git_state()},
        "code": described,
    }
    earlier = run_dir.owner.folder.read(PROVENANCE_FILE) or b""
    run_dir.owner.write(PROVENANCE_FILE, earlier + json.dumps(line).encode() + b"\n")


def git_state(folder: Path) -> dict[str, Any] | None:
    """The commit, and whether tracked files differ from it. None outside a repository, or without git."""
    command = [
        "git",
        "--no-optional-locks",
        "-c",
        "core.fsmonitor=false",
        "status",
        "--porcelain=v2",
        "--branch",
        "-uno",
    ]
    try:
        lines = subprocess.run(command, cwd=folder, capture_output=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    return {"commit": lines[0].split()[-1].decode(), "dirty": any(not line.startswith(b"#") for line in lines)}


@functools.cache
def _own_git_state() -> dict[str, Any] | None:
    root = Path(__file__).parents[2]
    return git_state(root) if (root / ".git").exists() else None


@functools.cache
def _versions(names: tuple[str, ...]) -> dict[str, str]:
    return {name: found.version for name in names for found in list(importlib.metadata.distributions(name=name))[:1]}


def _distributions_of(paths: list[Path]) -> tuple[str, ...]:
    """Of the files that are installed."""
    roots = [(path, folder) for path in paths for folder in path.parents if folder.name.endswith("-packages")]
    tops = {path.relative_to(folder).parts[0].removesuffix(".py") for path, folder in roots}
    by_module = importlib.metadata.packages_distributions() if tops else {}
    return tuple(sorted(name for top in tops for name in by_module.get(top, ())))


def _is_installed(module: Any) -> bool:
    path = getattr(module, "__dict__", {}).get("__file__")
    return not isinstance(path, str) or "-packages" in path or path.startswith(sysconfig.get_path("stdlib"))


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
