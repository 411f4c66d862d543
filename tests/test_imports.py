"""Imports go in one direction between packages, and never in a circle. docs/contributing.md has the table."""

import ast
import graphlib

from conftest import ROOT

BASE = {"args", "base", "utils", "storage", "migrations"}
MODEL = BASE | {"model", "kernels"}
BELOW_CALLBACKS = MODEL | {"optim", "optimizers", "distributed", "config", "checkpoint", "data", "planning"}
BELOW_RECIPES = BELOW_CALLBACKS | {"objectives", "callbacks", "train"}
TOP = BELOW_RECIPES | {"recipes", "inference", "export", "study", "api"}

# Each part, and the parts or single modules that it may import.
ALLOWED = {
    "args": set(),
    "optim": set(),
    "base": {"args", "utils"},
    "utils": {"args", "optimist.errors"},
    "storage": BASE,
    "migrations": BASE | {"data", "model"},  # each stands beside the package whose files it opens
    "distributed": BASE | {"optim.bundles", "optim.shards"},
    "config": BASE | {"optim.catalog", "optim.hints", "optim.plugins", "optimist.distributed.topology"},
    "checkpoint": BASE | {"distributed", "config"},
    "data": BASE,
    "kernels": BASE | {"optim.products"},
    "model": MODEL | {"optim.plugins", "optim.products", "optimist.checkpoint.format", "optimist.checkpoint.sharded"},
    "optimizers": BASE | {"optim"},
    "planning": BELOW_CALLBACKS,
    "callbacks": BELOW_CALLBACKS,
    "objectives": MODEL
    | {"data", "distributed", "optimist.callbacks.base", "optimist.checkpoint.logs", "optim.plugins"},
    "train": BELOW_RECIPES,
    "recipes": BELOW_RECIPES,
    "export": BELOW_CALLBACKS,
    "inference": BELOW_RECIPES | {"export"},
    "study": BELOW_RECIPES | {"pretrain"},
    "api": TOP,
    "cli": TOP,
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for pattern in ("*.py", "optim/*.py", "optimist/**/*.py")
    for path in ROOT.glob(pattern)
}


def part_of(module):
    first, _, rest = module.partition(".")
    if first != "optimist":
        return "recipes" if first in ("pretrain", "finetune") else first
    if rest in ("", "api", "__main__"):
        return "cli" if rest == "__main__" else "api"
    return rest.partition(".")[0] if (ROOT / "optimist" / rest.partition(".")[0]).is_dir() else "base"


def imports(module):
    """All of them: also those inside functions, `__main__` blocks and `if TYPE_CHECKING`."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            found |= {name if (name := f"{node.module}.{a.name}") in MODULES else node.module for a in node.names}
    assert all(name in MODULES for name in found if name.startswith("optimist")), f"{module} imports a missing module"
    return found & MODULES.keys()


GRAPH = {module: imports(module) for module in MODULES}


def test_each_part_imports_only_what_it_may():
    assert set(map(part_of, MODULES)) == set(ALLOWED)
    wrong = [
        f"{module} imports {other}"
        for module, others in GRAPH.items()
        for other in others
        if not {other, part_of(other)} & {part_of(module), *ALLOWED[part_of(module)]}
    ]
    assert not wrong


def test_no_modules_import_each_other_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES) > 100


def test_only_a_studys_runs_import_a_recipe():
    importers = [module for module, others in GRAPH.items() if part_of(module) == "study" and "pretrain" in others]
    assert importers == ["optimist.study.execution"]
