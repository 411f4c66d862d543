"""Gives an adapter's run its own copy of each model that the adapter needs, and that might otherwise go."""

from collections.abc import Mapping
from pathlib import Path

from optimist.causal_lm import WEIGHTS_FILE
from optimist.checkpoint.format import link_tensors_or_copy, write_manifest
from optimist.checkpoint.run_dir import RunDirectory
from optimist.checkpoint.sharded import INDEX_FILE
from optimist.errors import RunError
from optimist.interfaces import BaseFolder
from optimist.storage import layout
from optimist.storage.ownership import MANIFEST_FILE
from optimist.utils import console


def keep_bases(run_dir: RunDirectory, bases: Mapping[str, BaseFolder]) -> None:
    for name, base in bases.items():
        if run_dir.owner.manifest(name) is None:
            with run_dir.writing(name) as staging:
                copied = _link_weights(base, staging)
            how = "as hard links, which take no space"
            if copied:
                how = f"as a copy of {copied / 1e6:,.1f} MB, since hard links are not possible from there"
            console.say(f"{'Base':<9} {base.path} is kept in {run_dir.path / name}, {how}")


def _link_weights(base: BaseFolder, target: Path) -> int:
    """Without the optimizer's state. Returns the bytes of weights that had to be copied."""
    manifest = layout.manifest_of(base.path)
    names = [name for name in manifest.get("files", ()) if (base.path / name).exists()]
    names = names or [path.name for path in base.path.glob("*") if path.is_file() and path.name != MANIFEST_FILE]
    names = [name for name in names if not name.endswith(".pt")]
    if any(name.startswith(WEIGHTS_FILE) for name in names):
        names = [name for name in names if not name.endswith((".distcp", INDEX_FILE))]
    for name in names:
        link_tensors_or_copy(base.path / name, target / name)
    if not names or layout.manifest_of(base.path).get("checksum") != base.checksum:
        raise RunError(f"the base model in {base.path} was replaced while this run started. Start it again.")

    tensors = list(filter(layout.is_tensor_file, names))
    known = {name: manifest["files"][name] for name in tensors if name in manifest.get("files", ())}
    write_manifest(target, {key: value for key, value in manifest.items() if key != "checksum"}, known)
    return sum((target / name).stat().st_size for name in tensors if not (target / name).samefile(base.path / name))
