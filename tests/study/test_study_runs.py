"""The names under which a study's runs are cached, and their stored results."""

import dataclasses
import json
import multiprocessing
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from conftest import ROOT
from helpers import written
from study_helpers import TWO_ARMS, study_from

from args import OptimArgs, PretrainArgs, UsageError
from optimist.config.parse import parse
from optimist.study.pool import Pool, _start_worker
from optimist.study.runs import code_only, hash_optim_source, load_result, run_name


def test_a_run_is_reused_only_for_the_same_settings_data_and_code():
    def name(flags="", data="data"):
        return run_name(study_from(TWO_ARMS, f"--optim.hint_method h.py:f {flags}").arms["lr 0.1"].args, data)

    Path("h.py").write_text("def f(grad): return grad")
    first = name()
    assert name("--logger_name none") == first and len({first, name("--seed 1"), name(data="other")}) == 3
    Path("h.py").write_text("def f(grad): return -grad")
    assert name() != first


ADAMW = OptimArgs(name="adamw")
PACKAGE = {
    "__init__.py": "from my_optimizers.child import Child\n",
    "child.py": "from my_optimizers.parent import Parent\nclass Child(Parent): pass\n",
    "parent.py": "from optim import OFTRL\nclass Parent(OFTRL): pass\n",
    "unrelated.py": "",
}


@pytest.fixture
def package(monkeypatch):
    for name, source in PACKAGE.items():
        written(f"site/my_optimizers/{name}", source)
    monkeypatch.syspath_prepend(Path("site").resolve())
    yield Path("site/my_optimizers")
    for module in [module for module in sys.modules if module.startswith("my_optimizers")]:
        del sys.modules[module]


def new_pool():
    return Pool(Path("runs"), "data", workers=1, gpus=0)


@pytest.mark.parametrize("class_path", ["my_optimizers.Child", "my_optimizers.child.Child"])
@pytest.mark.parametrize(("edited", "is_reused"), [("child.py", False), ("parent.py", False), ("unrelated.py", True)])
def test_editing_an_optimizer_class_or_its_base_renames_its_runs(package, class_path, edited, is_reused):
    args = parse(["--optim.name", class_path])
    with new_pool() as pool:
        before = pool.run_dir(args)
        (package / edited).write_text(PACKAGE[edited] + "EDITED = True\n")
        assert pool.run_dir(args) == before  # this study's workers have imported the old code
    with new_pool() as pool:
        assert (pool.run_dir(args) == before) == is_reused


def test_optimizer_class_that_cannot_be_imported_is_a_usage_error(package):
    with pytest.raises(UsageError, match=r"optim\.name: my_optimizers defines no 'Typo'"):
        run_name(parse(["--optim.name", "my_optimizers.Typo"]), "data")


def test_run_names_equal_those_of_version_1():
    """Each has the options that the default preset of that release gave it."""
    omuon = "--optim.learning_rate 0.012 --optim.min_lr 0 --optim.schedule linear --optim.beta1 0.8"
    omuon += " --optim.embedding_lr_ratio 4"
    other = "--optim.learning_rate 3e-3 --optim.schedule cosine"
    common = "--kernel torch --derive_defaults false --optim.weight_decay 0.1 --train.lr_warmup_fraction 0.05"
    common += " --eval.initial_validation false --data.split_by position --eval.weight_by tokens"
    lines = (f"omuon {omuon}", f"adamw --seed 1 {other}", f"optim.ftrl.FTRL {other}")
    names = [run_name(parse(f"--optim.name {line} {common}".split()), "data") for line in lines]
    assert names == json.loads((ROOT / "tests/stored/version-1-runs/study-runs.json").read_text()), (
        f"Cached study runs would be renamed. The code in optim/ hashes to {hash_optim_source()}. If you edited it, "
        "see RELEASED_OPTIM_HASHES in optimist/migrations/study.py. Otherwise check run_name and the presets."
    )


def test_comments_and_docstrings_do_not_count_as_code():
    documented = 'def f():\n    """Two\n    lines."""\n\n    # why\n    return "#"  # not a comment\n'
    assert code_only(documented) == ["def f():", '    return "#"']


def test_changing_a_default_does_not_reuse_runs_of_the_old_default(monkeypatch):
    old, new = (run_name(PretrainArgs(seed=seed, optim=ADAMW), "data") for seed in (42, 43))
    monkeypatch.setattr("optimist.study.runs.PretrainArgs", lambda: PretrainArgs(seed=43))
    assert [run_name(PretrainArgs(seed=seed, optim=ADAMW), "data") for seed in (42, 43)] == [old, new] and old != new


def test_new_option_renames_only_the_runs_that_set_it(monkeypatch):
    name = run_name(PretrainArgs(optim=ADAMW), "data")
    later_args = dataclasses.make_dataclass("LaterArgs", [("new_option", int, 0)], bases=(PretrainArgs,))
    monkeypatch.setattr("optimist.study.runs.PretrainArgs", later_args)
    assert run_name(later_args(optim=ADAMW), "data") == name != run_name(later_args(optim=ADAMW, new_option=1), "data")


def test_a_result_of_version_1_keeps_its_values_and_gets_its_costs():
    run_dir = ROOT / "tests/stored/version-1/study-run"
    stored, found = json.loads((run_dir / "result.json").read_text()), load_result(run_dir).to_dict()
    assert found["curves"]["tokens"][-1] == (stored["steps"], stored["tokens"])
    assert {
        "format_version": 1,
        **found,
        "curves": {name: found["curves"][name] for name in stored["curves"]},
    } == stored


@pytest.mark.parametrize(("gpus", "expected"), [(0, 1), (1, 0)])
def test_workers_keep_freed_memory_on_a_cpu_only(monkeypatch, gpus, expected):
    keep_freed_memory = Mock()
    monkeypatch.setattr("optimist.study.pool.keep_freed_memory", keep_freed_memory)
    monkeypatch.setattr("optimist.study.pool.signal", Mock())  # this process must still handle Ctrl-C
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    _start_worker(multiprocessing.Value("i", 0), None, gpus, threads=1)
    assert keep_freed_memory.call_count == expected
