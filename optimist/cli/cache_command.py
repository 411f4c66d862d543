"""`optimist cache`. Its docstring is its help."""

from optimist.config.options import Parser, bounded
from optimist.utils import console, files


def cache(words: list[str]) -> int:
    """Lists the cached tokens, tokenizers and models, or prunes them.

    Whatever is pruned is built again by the next run that needs it.
    """
    parser = Parser("cache", cache.__doc__)
    parser.add_argument("--data.cache_dir", dest="root", metavar="DIR", help="By default the one that runs use.")
    parser.add_argument(
        "--prune",
        type=bounded(float, 0),
        nargs="?",
        const=30,
        metavar="DAYS",
        help="Removes what is outdated or damaged, or has not been used for this many days. By default 30.",
    )
    options = parser.parse_args(words)
    from optimist.data.cache_entries import cache_entries

    root = files.cache_root(options.root)
    entries = list(cache_entries(root))
    if options.prune is not None:
        entries = [entry for entry in entries if entry.is_useless or entry.unused_days >= options.prune]
    for entry in entries:
        if options.prune is not None:
            entry.remove()
        row = (
            f"{entry.size / 1e6:>10,.1f} MB  unused for {entry.unused_days:>3.0f} days  {entry.path.relative_to(root)}"
        )
        print(console.printable(f"{row}  {entry.content}".rstrip()))
    total = f"{sum(entry.size for entry in entries) / 1e6:,.1f} MB"
    print(f"{total} in {root}" if options.prune is None else f"Removed {total} from {root}")
    return 0
