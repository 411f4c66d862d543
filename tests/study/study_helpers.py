"""What the tests of studies share."""

from pathlib import Path

from optimist.config.parse import split_words
from optimist.study.spec import read_study

TWO_ARMS = "arms:\n  adamw: {optim.name: adamw}\n  lr 0.1: {optim: {name: oftrl}}\n"


def study_from(text, flags=""):
    Path("study.yaml").write_text(text)
    return read_study(["study.yaml"], split_words(flags.split()).flags)
