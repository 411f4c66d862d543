"""Which model a checkpoint's run started from, and where that is now."""

import dataclasses
from contextlib import suppress
from pathlib import Path

import yaml

from args import UsageError
from optimist.model.adapters import bases
from optimist.model.loading import checkpoints, locating
from optimist.model.loading.saved_model import SavedModel
from optimist.model.loading.starting_weights import stored_record
from optimist.storage import hub, layout
from optimist.utils import console


def starting_point(saved: SavedModel) -> str | None:
    """Its name, or None for a model that was not trained from another. It refuses one that has changed since."""
    folder, options = saved.folder, saved.options
    config = yaml.safe_load((folder / layout.CONFIG_FILE).read_bytes()) if layout.manifest_of(folder) else {}
    named = config.get("checkpoint_dir") or config.get("initial_checkpoint_dir")
    goes_on_with_peft = named and saved.adapter and "peft_type" in (saved.adapter.peft or {})
    if saved.adapter and not goes_on_with_peft:
        _ = saved.source  # which refuses a base with other weights
        return saved.base or checkpoints.locate_base(folder, saved.adapter, options)
    if not named:
        return None
    record = stored_record(folder)
    name = record["name"] if record else hub.with_revision(named, config.get("revision"))
    origin = saved.spec.origin.name or ""
    if not Path(name).is_dir() and hub.split_revision(origin)[0] == hub.split_revision(name)[0]:
        return origin  # on the Hub, at the commit that was used
    if record is None or not Path(name).is_dir():
        return name
    backend = "auto" if saved.spec.backend == "factory" else saved.spec.backend  # a fingerprint depends on it
    for candidate in (name, *map(str, bases.places_in_its_run(name))):
        with suppress(UsageError), console.muted():
            found = checkpoints.find_model(candidate, "its base", dataclasses.replace(options, backend=backend))
            if checkpoints.open_weights(found, None, options).fingerprint() == record["fingerprint"]:
                return str(locating.locate_files(candidate, "its base", options))
    raise UsageError(f"{name} no longer has the weights that this run started from. Name the baseline's folder.")
