"""Which files a run trains on, and which it validates on. It is the same in both recipes."""

from pathlib import Path
from typing import NamedTuple

from args import DataArgs, ExampleArgs, UsageError
from optimist.data.sources import SourceFile, mixture_names, standard_library
from optimist.data.splits import Splits, find_splits
from optimist.utils import console
from optimist.utils.refusals import refuse_new_run, resuming

BUILT_IN_EXAMPLES = Path(__file__).with_name("finetune") / "model-written-examples.jsonl"


class RunFiles(NamedTuple):
    """
    Attributes:
        train: For each corpus of the mixture, by its name.
        validation: For each set that has files of its own, by name. A set without a name has the empty one.
        to_split: For each corpus that has none, the name of the set that `data.split` takes from it.
    """

    train: dict[str, list[SourceFile]]
    validation: dict[str, list[SourceFile]]
    to_split: dict[str, str]


def find_run_files(data: DataArgs, part: str = "val") -> RunFiles:
    """`data.val_path` and `data.split` outrank a folder's own validation and test files, which are never trained on."""
    is_finetuning = isinstance(data, ExampleArgs)
    built_in = "the built-in examples, which a language model wrote" if is_finetuning else "Python's standard library"
    names = mixture_names(data, built_in)
    paths = {"": data.val_path} if isinstance(data.val_path, str) else data.val_path or {}
    given = {name: held_out_files(data, path, "data.val_path", part) for name, path in paths.items()}
    found = RunFiles({}, dict(given), {})
    for name, (path, _) in zip(names, data.mixture(), strict=True):
        if path or is_finetuning:
            splits = find_splits(path or str(BUILT_IN_EXAMPLES), data, "data.path")
        else:
            splits = Splits(standard_library(), [], [])
        if not splits.train:
            raise UsageError(f"{name} has validation and test files, but none to train on. Name one with --data.path.")
        found.train[name] = _without_held_out(splits.train, given)
        own = [] if given or data.split else splits.held_out(part)
        if own:
            found.validation[name if names[1:] else ""] = own
        elif not given:
            found.to_split[name] = name if names[1:] else ""
        used = {source.identity() for group in found.validation.values() for source in group} if any(splits[1:]) else ()
        _say_which(own, [source for source in splits.val + splits.test if source.identity() not in used])
    if part == "test" and found.to_split and not data.split_weights()[2]:
        raise UsageError("eval.part is test, but data.split has no third weight. Try 90,5,5.", "eval.part")
    return found


def held_out_files(data: DataArgs, location: str | list[str], option: str, part: str) -> list[SourceFile]:
    """The files to measure on. Of a folder with several splits, they are those of `part`, or else of the other one."""
    splits = find_splits(location, data, option)
    chosen = splits.held_out(part) or splits.val or splits.test
    if not chosen:
        return splits.train
    _say_which(chosen, [source for group in splits[1:] for source in group if source not in chosen])
    return chosen


def check_paths_exist(data: DataArgs, part: str = "val") -> None:
    """A quick check before a run starts. What only a new run may not do is refused later."""
    with console.muted(), resuming():
        find_run_files(data, part)


def _without_held_out(sources: list[SourceFile], validation: dict[str, list[SourceFile]]) -> list[SourceFile]:
    if not validation:
        return sources
    held_out = {source.identity() for group in validation.values() for source in group}
    kept = [source for source in sources if source.identity() not in held_out]
    if not kept:
        refuse_new_run(
            f"data.val_path has the very files of data.path, such as {sources[0].path}, so the validation loss would "
            "only show what the model has memorized. Name other files, or else:",
            {"To hold out a part of them": "--data.split 95,5, in place of --data.val_path"},
        )
    elif kept != sources:
        console.say("data.val_path's files are also in data.path, and are not trained on.")
    return kept or sources


def _say_which(used: list[SourceFile], unused: list[SourceFile]) -> None:
    def listed(sources: list[SourceFile]) -> str:
        return console.printable(str(sources[0].path)) + (f" and {len(sources) - 1:,} more" if sources[1:] else "")

    if used:
        console.say(f"By its name, the held-out data is {listed(used)}.")
    if unused:
        console.say(f"Not used, as another split by its name: {listed(unused)}. To read a file, give its own path.")
