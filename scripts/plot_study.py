"""Draws one of a study's figures from its results.json, as the figure in docs/results.md is."""

import argparse
import json
from pathlib import Path

from optimist.migrations.study import upgrade_results
from optimist.study import figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("figure", choices=["loss_curves", "rate_sensitivity", "hint_quality"])
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    results = upgrade_results(json.loads(options.results.read_text(encoding="utf-8")))
    with figures.styled():
        figure = getattr(figures, options.figure)(results)
        if figure is None:
            parser.error("this study has nothing for that figure")
        figure.savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
