"""Where an adapter's base model is, and which folders its run must keep so that it stays there."""

from collections.abc import Iterator
from pathlib import Path

from optimist.model.adapters.lora import ADAPTER_FILE, Adapter
from optimist.model.loading.backends import LoadOptions
from optimist.storage import layout
from optimist.storage.ownership import DISCARDED, MANIFEST_FILE
from optimist.utils import files


def kept_base(folder: Path, adapter: Adapter) -> Path | None:
    """The copy in the adapter's run. A checkpoint that was taken out of its run looks where that was."""
    runs = [layout.run_of(folder), layout.manifest_of(folder).get("launch", {}).get("run_directory")]
    copies = (Path(run, layout.base_name(adapter.base_fingerprint)) for run in runs if run)
    return next((copy for copy in copies if (copy / MANIFEST_FILE).exists()), None)


def places_in_its_run(checkpoint: str) -> Iterator[Path]:
    """Where a checkpoint that was a run's final/ or best/ may have gone since."""
    path = Path(checkpoint)
    run = next((each for each in (path, path.parent) if path.is_absolute() and layout.is_run_directory(each)), None)
    if run:
        for pattern in (f"{layout.FINAL}-*", f"{DISCARDED}/*", "step-*"):
            yield from (manifest.parent for manifest in sorted(run.glob(f"{pattern}/{MANIFEST_FILE}"), reverse=True))


def must_be_kept(folder: Path, options: LoadOptions) -> bool:
    """Whether Optimist may replace or prune it, or what it depends on. A Hub model or a user's folder stays."""
    if folder.resolve().parent in (options.models_cache.resolve(), (files.cache_root() / "models").resolve()):
        return True
    if not (folder / MANIFEST_FILE).exists():
        return False
    # Under such a name, its parent becomes a run as soon as it is resumed.
    name = folder.resolve().name
    has_a_runs_name = layout.is_step(name) or name in (layout.FINAL, layout.BEST)
    return has_a_runs_name or layout.run_of(folder) is not None or (folder / ADAPTER_FILE).exists()
