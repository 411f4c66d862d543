"""Fills a run directory from its mirror. It does not import torch."""

from pathlib import Path

from filelock import Timeout

from args import RunArgs, UsageError
from optimist.storage import layout
from optimist.storage.mirror import RUN_FILES, Mirror
from optimist.storage.ownership import ANY_CONTENT, Owner, new_id
from optimist.storage.run_owner import LOGS, check_nothing_is_in_the_way, open_owner
from optimist.utils import console, files

RESTORED_STEPS = 2  # a damaged one then has another to fall back on


def restore_from_mirror(args: RunArgs) -> bool:
    """Fills a run directory that has no checkpoint, if the run is to resume. Returns whether it has one now."""
    if not (args.mirror and args.out_dir and args.resume in (True, "auto")):
        return False
    run_dir = Path(args.out_dir).expanduser()
    if layout.checkpoint_folders(run_dir):
        return True
    mirror = Mirror(str(args.mirror))
    if not mirror.can_be_resumed:
        return False
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        with files.locked(run_dir / ".restoring"):  # the ranks of a machine start together
            if not layout.checkpoint_folders(run_dir):
                with files.locked(run_dir / layout.LOCK_FILE, timeout=0):
                    _restore(mirror, open_owner(run_dir))
    except Timeout as error:
        raise UsageError(f"another run is writing {run_dir}. Wait for it, or choose another --out_dir.") from error
    except OSError as error:
        raise UsageError(f"cannot restore {run_dir} from {mirror.folder}: {error}") from error
    return True


def _restore(mirror: Mirror, run: Owner) -> None:
    here = run.checkpoints()
    if any(map(layout.is_step, here)):  # opening it has finished a restore that was cut short
        return
    steps = layout.steps_newest_first(mirror.found)[:RESTORED_STEPS]
    names = [*steps, *(name for name in mirror.found if not layout.is_step(name))]
    check_nothing_is_in_the_way(run, None, (), names)
    console.say(f"Restoring the run from {mirror.folder}")
    run.claim("run", mirror.owner.id or new_id())
    with run.staging("restored") as staging:
        for name in RUN_FILES:
            mirror.folder.download(name, staging / name)
        for name in names:
            (staging / name).mkdir()
            for file in mirror.owner.own_files(name):
                mirror.folder.download(f"{name}/{file}", staging / name / file)
        # An attempt that saved no step may have left its logs here.
        run.set_aside_files(list(LOGS))
        for name in here.keys() & names:
            run.set_aside(name)
        checksums = {name: mirror.found[name]["checksum"] for name in names}
        run.install_all(staging, dict.fromkeys(RUN_FILES, ANY_CONTENT) | checksums)
