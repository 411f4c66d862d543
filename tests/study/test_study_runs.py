"""The names under which a study's runs are cached, and their stored results."""

from pathlib import Path

from study_helpers import TWO_ARMS, study_from

from optimist.study.runs import run_name


def test_a_run_is_reused_only_for_the_same_settings_data_and_code():
    def name(flags="", data="data"):
        return run_name(study_from(TWO_ARMS, f"--optim.hint_method h.py:f {flags}").arms["lr 0.1"].args, data)

    Path("h.py").write_text("def f(grad): return grad")
    first = name()
    assert name("--logger_name none") == first and len({first, name("--seed 1"), name(data="other")}) == 3
    Path("h.py").write_text("def f(grad): return -grad")
    assert name() != first
