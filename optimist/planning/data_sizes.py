"""How many tokens a run's corpora have, as far as that can be told without tokenizing."""

from typing import NamedTuple

from args import RunArgs, UsageError
from optimist.config.validate import has_built_in_data
from optimist.data.pretrain.corpus import split_corpus
from optimist.data.pretrain.token_files.source import TokenFiles
from optimist.data.run_files import find_run_files
from optimist.data.sources import COMPRESSION_RATIO, COMPRESSIONS, SourceFile, mixture_names
from optimist.data.stages import first_keys
from optimist.errors import RunError
from optimist.interfaces import TrainState
from optimist.planning.data_history import DataHistory
from optimist.planning.schedule import TrainingSchedule
from optimist.planning.stage_table import stage_figures
from optimist.utils import console
from optimist.utils.urls import without_credentials

BYTES_PER_TOKEN = 4


class CorpusSize(NamedTuple):
    tokens: int
    """To train on."""
    is_exact: bool


def corpus_sizes(args: RunArgs) -> tuple[list[CorpusSize], list[str]]:
    """Of each corpus in the mixture, or else a warning that says why they are unknown."""
    if args.data.path is None and not has_built_in_data(args):
        return [], []  # its corpus is yet to be named
    if args.has_data_per_rank():
        return _guess(args)[0], []  # its paths may be on other machines
    return _guess(args)


def _guess(args: RunArgs) -> tuple[list[CorpusSize], list[str]]:
    try:
        with console.muted():
            found = find_run_files(args.data, args.eval.part)
            return [_size(args, sources, name in found.to_split) for name, sources in found.train.items()], []
    except (UsageError, RunError, OSError) as error:
        return [], [f"the run would fail: {error}"]


def _size(args: RunArgs, sources: list[SourceFile], is_split: bool) -> CorpusSize:
    if all(source.format == "tokens" for source in sources):
        corpus = split_corpus(
            args, None, {"": TokenFiles(sources, args.data.token_dtype)}, {}, {"": ""} if is_split else {}
        )
        return CorpusSize(max(1, len(corpus.train[""])), is_exact=True)
    paths = [source.path for source in sources]
    weights = args.data.split_weights() if is_split else (1.0,)
    size = sum(path.stat().st_size * (COMPRESSION_RATIO if path.suffix in COMPRESSIONS else 1) for path in paths)
    return CorpusSize(max(1, round(size / BYTES_PER_TOKEN * weights[0] / sum(weights))), is_exact=False)


def describe_corpora(args: RunArgs, sizes: list[CorpusSize], run_tokens: int) -> list[dict]:
    mixture = args.data.mixture()
    total = sum(weight for _, weight in mixture)
    return [
        {
            "path": without_credentials(path),
            "tokens": size.tokens,
            "is_exact": size.is_exact,
            "share": weight / total,
            "epochs": run_tokens * weight / total / size.tokens,
        }
        for (path, weight), size in zip(mixture, sizes, strict=False)
    ]


def describe_stages(args: RunArgs, sizes: list[CorpusSize], schedule: TrainingSchedule) -> list[dict]:
    names = mixture_names(args.data, "the default corpus")
    tokens = [sizes[place].tokens if sizes else None for place in range(len(names))]
    history = DataHistory(keys=first_keys(len(names))).planned(args, schedule, TrainState(), has_new_weights=True)
    corpora = dict(zip(history.keys, zip(names, tokens, strict=True), strict=True))
    return stage_figures(history.stages, schedule.total_samples, schedule.length, corpora)


def data_lines(corpora: list[dict]) -> dict[str, str]:
    rows = [
        f"{corpus['path'] or 'the default corpus'}: {'' if corpus['is_exact'] else 'about '}"
        f"{console.count(corpus['tokens'])} tokens, {corpus['share']:.0%} of the samples, "
        f"{corpus['epochs']:,.2f} epochs"
        for corpus in corpora
    ]
    return {"Data": f"\n{'':<10}".join(rows)} if rows else {}
