"""The docs: their examples run, what they name exists, and their references cover the code."""

import ast
import glob
import io
import json
import math
import re
import runpy
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from conftest import ROOT, instructions, losses, questions, records, sentences, write_jsonl, write_rows
from helpers import table, written
from model_helpers import build

from optim import plugins
from optimist import api
from optimist.config import schema
from optimist.config.parse import parse
from optimist.data.sources import SourceFile

DOCS = ROOT / "docs"
REFERENCE = DOCS / "reference"
PAGES = [ROOT / "README.md", ROOT / "studies/README.md", *sorted(DOCS.rglob("*.md"))]
SOURCES = [*ROOT.glob("*.py"), *ROOT.glob("optim/*.py"), *ROOT.glob("optimist/**/*.py")]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def section(page, heading=None):
    """The text under a second-level heading, or the whole page."""
    return read(page).split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else read(page)


def blocks(page, language, heading=None):
    return [body for found, body in FENCE.findall(section(page, heading)) if found == language]


def command_lines(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


# The pages and sections that a reader follows: every block runs


@pytest.fixture
def follow(optimist, base, monkeypatch):
    """Follows a page from top to bottom as a reader would, with short runs and a tiny model in place of a download."""
    for index in range(20):
        written(f"books/{index}.txt", " ".join(sentences(20, index)))
    written("examples.csv", table([("instruction", "output"), *(row.values() for row in instructions(30))]))
    library = [SourceFile(path.resolve(), "text") for path in sorted(Path("books").iterdir())]
    monkeypatch.setattr("optimist.data.sources.standard_library", lambda: library)

    def shortened(recipe, resumes):
        options = {"train.max_steps": 4 if resumes else 2, "train.global_batch_size": 2, "eval.max_iters": 1}
        options |= {"eval.max_new_tokens": 2, "train.max_seq_length": 256 if recipe == "finetune" else 16}
        return options | ({"checkpoint_dir": str(base)} if recipe == "finetune" else {})

    def load_config(recipe, *configs, overrides=None, real=api.load_config):
        real(recipe, *configs, overrides=overrides)  # the page's own values must be valid too
        given = overrides or {}
        return real(recipe, *configs, overrides=given | shortened(recipe, given.get("resume") is True))

    monkeypatch.setattr(api, "load_config", load_config)

    def run_command(words):
        match words:
            case ["optimist", "pretrain" | "finetune" as recipe, *rest] if "world/" in " ".join(rest):
                optimist(recipe, *rest, "--train.max_steps=3", "--eval.max_iters=1")  # each starts from the last
            case ["optimist", "chat", *rest]:
                optimist("chat", *rest, "--max_new_tokens", 4)
            case ["optimist", "pretrain" | "finetune" as recipe, *rest]:
                rest = [word for word in rest if not word.startswith("HuggingFaceTB/")]
                options = shortened(recipe, "--resume" in rest)
                optimist(recipe, *rest, *(f"--{name}={value}" for name, value in options.items()))
            case ["optimist", "compare", *rest]:
                flags = "--train.max_steps 2 --eval.max_iters 1 --seeds 2 --tune.max_trials 3 --workers 1"
                assert "verdict" in optimist("compare", *rest, *flags.split(), "--data.path", "books/")
            case ["optimist", "generate", *rest]:
                optimist("generate", *rest, "--max_new_tokens", 2)
            case ["optimist", *rest]:
                optimist(*rest)
            case ["python", script]:
                runpy.run_path(str(ROOT / script))
            case ["printf", "%s\\n", *rest]:
                pipe = rest.index("|")
                monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in rest[:pipe])))
                run_command(rest[pipe + 1 :])
            case ["make", target]:
                assert re.search(f"^{target}:", read(ROOT / "Makefile"), re.MULTILINE), target
            case ["source", script]:
                assert f"VENV ?= {script.removesuffix('/bin/activate')}\n" in read(ROOT / "Makefile")
            case ["pip", "install", requirement]:
                extras = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
                assert requirement.partition("[")[0] == "." and set(re.findall(r"\w+", requirement)) <= set(extras)
            case _:
                pytest.fail(f"this test cannot run {shlex.join(words)}")

    def call(page, heading=None):
        text, scope = section(page, heading), {"__name__": "__main__"}
        found = list(FENCE.finditer(text))
        assert found and 2 * len(found) == text.count("```") and "~~~" not in text, "a block would be missed"
        for block in found:
            language, body = block.groups()
            file_name = re.search(rf"`([\w-]+\.{language.replace('python', 'py')})`:\n\n\Z", text[: block.start()])
            if language == "sh":
                for words in command_lines(body):
                    run_command(words)
            elif language == "python" and not file_name:
                exec(compile(body, page.name, "exec"), scope)
            elif language == "text":  # a command's output
                continue
            elif file_name and file_name[1] in text[block.end() :]:  # a file that a later command reads
                written(file_name[1], body)
            else:
                pytest.fail(f"this test cannot run the block {body!r}")
        return scope

    return call


@pytest.mark.slow
def test_the_readme_runs(follow):
    assert follow(ROOT / "README.md")["outcome"].val_loss > 0
    assert Path("exported/model.safetensors").exists() and Path("out/studies/ftrl-cpu/report.html").exists()


@pytest.mark.slow
def test_the_pretraining_config_runs(follow):
    follow(DOCS / "pretraining.md", "Configuration")
    assert yaml.safe_load(Path("out/books/config.yaml").read_text())["optim"]["name"] == "adamw"


@pytest.mark.slow
def test_the_guide_to_stages_runs(optimist):
    """At its real sizes, since the stages depend on each other."""
    for folder, count in {"web": 90, "books": 30}.items():
        for index in range(count):
            written(f"{folder}/{index}.txt", " ".join(sentences(60, f"{folder} {index}")))
    page = DOCS / "stages.md"
    for name, body in zip(("stages.yaml", "anneal.yaml"), blocks(page, "yaml", "The whole run"), strict=True):
        written(name, body)
    for block in blocks(page, "sh"):
        for _, *words in command_lines(block):
            optimist(*(name for word in words for name in (sorted(glob.glob(word)) if "*" in word else [word])))
    assert [losses(f"out/{name}", "step")[-1] for name in ("stable", "annealed", "long")] == [200, 240, 252]
    assert losses("out/annealed", "lr")[-1] == 0 < losses("out/long", "lr")[0]
    exported = transformers.AutoModelForCausalLM.from_pretrained("exported")
    ids = torch.tensor([api.load("out/mean").tokenizer.encode(" ".join(sentences(30, "new")))[:256]])
    assert ids.size(1) == 256 and exported(ids, labels=ids).loss < 1.1 * losses("out/long", "val_loss")[-1]


@pytest.mark.slow
def test_the_finetuning_example_runs(follow):
    follow(DOCS / "finetuning.md", "Train an adapter")
    assert Path("exported/model.safetensors").exists()


@pytest.mark.slow
def test_the_guide_to_rewards_and_teachers_runs(follow):
    follow(DOCS / "rewards-and-teachers.md")
    assert all(-0.32 <= each < 0 for each in losses("out/rewarded", "reward/brevity")) and Path("exported").exists()
    assert min(losses("out/student", "kl")) > 0


@pytest.mark.slow
def test_getting_started_runs(follow):
    follow(DOCS / "getting-started.md")
    assert [row["step"] for row in records("out/first/metrics.jsonl")] == [1, 2, 3, 4]
    assert losses("out/aligned", "val_loss")[0] == pytest.approx(math.log(2))
    assert Path("animals.gguf").read_bytes().startswith(b"GGUF")


@pytest.mark.slow
def test_the_python_guide_runs(follow):
    follow(DOCS / "python.md", "Training from Python")
    assert [row["step"] for row in records("out/api/metrics.jsonl")] == [1, 2, 3, 4]
    assert len(losses("out/callback", "perplexity")) == 2 and Path("exported/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.thorough
def test_the_example_study_runs(follow):
    follow(DOCS / "comparing-optimizers.md", "From an idea to a figure")
    assert len(losses("out/trend-cooled")) == 20
    sizes = json.loads(Path("out/studies/trend/results.json").read_text())["sizes"]
    assert sizes["narrow"]["parameters"] < sizes["wide"]["parameters"]
    for size in sizes.values():
        assert (
            set(size["matches"]) == {"gradient", "trend"}
            and Path("out/studies/trend", size["folder"], "report.html").exists()
        )
    assert (
        Path("out/studies/trend/figures/token_multipliers.pdf").exists()
        and Path("out/studies/trend/sizes.csv").exists()
    )


@pytest.mark.parametrize("block", ["```sh\nls\n```", "```toml\na = 1\n```", "```\noptimist presets\n```"])
def test_a_block_that_is_not_run_fails(follow, block):
    with pytest.raises(pytest.fail.Exception, match="cannot run"):
        follow(Path(written("page.md", f"# Page\n\n{block}\n")))


# The other pages' examples


def test_the_docs_own_hint_and_optimizer_train(run):
    hint, optimizer = blocks(DOCS / "python.md", "python", "Extending")
    Path("my_hint.py").write_text(hint)
    Path("my_optimizer.py").write_text(optimizer)
    Path("args.py").write_text("raise SystemExit('the folder was put on the path')")
    path_before = list(sys.path)
    run("plain")
    run("hint", "--optim.hint_method my_hint.py:agreeing")
    run("optimizer", "--optim.name my_optimizer.py:OptimisticSign --optim.hint_method 1")
    assert losses("hint") != losses("plain") and sys.path == path_before
    assert all(losses(name)[-1] < losses(name)[0] - 0.5 for name in ("hint", "optimizer"))

    agreeing = plugins.load("my_hint.py:agreeing")
    assert agreeing(grad=torch.tensor([2.0, -3.0]), momentum=torch.tensor([1.0, 1.0])).tolist() == [2, 0]
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad = torch.tensor([2.0, -3.0])
    plugins.load("my_optimizer.py:OptimisticSign")([weight], lr=0.5).step()
    assert weight.tolist() == [-0.5, 0.5]


def test_the_docs_loop_runs():
    scope = {}
    for block in blocks(DOCS / "optimizers.md", "python"):
        exec(block, scope)
    assert scope["loss"]().item() < 0.01

    model = transformers.AutoModelForCausalLM.from_pretrained(build("llama"))
    rows = [{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}] * 8
    args = transformers.TrainingArguments("out", max_steps=20, learning_rate=0.02, logging_steps=1, report_to="none")
    trainer = scope["make_trainer"](model, args, rows)
    trainer.train()
    history = trainer.state.log_history
    assert history[-2]["loss"] < history[0]["loss"] / 2 and trainer.optimizer.state[model.lm_head.weight]["step"] == 20


# What the pages name exists


def page_id(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_the_docs_commands_and_options_exist(page):
    for block in blocks(page, "sh"):
        for program, command, *words in (line for line in command_lines(block) if len(line) > 1):
            line = " ".join(words)
            is_training = program == "optimist" and command in ("pretrain", "prepare", "finetune")
            if is_training and "--print_config" not in line and ".yaml" not in line:
                recipe = schema.FINETUNE if command == "finetune" else schema.PRETRAIN
                parse([word for word in words if word != "--preview"], schema=recipe)
    groups = "|".join(schema.FINETUNE.groups)
    named = set(re.findall(rf"(?:`|--)((?:{groups})\.[a-z_0-9]+)[`: ]", read(page)))
    assert named <= {*schema.PRETRAIN.options, *schema.FINETUNE.options}
    for path in re.findall(r"\b(?:scripts|examples|tests|optimist|optim)/[\w/]+\.(?:py|yaml|sbatch)\b", read(page)):
        assert (ROOT / path).exists(), path


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_the_docs_links_and_anchors_exist(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", FENCE.sub("", read(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w/-]+\.md)\)", section(ROOT / "README.md", "Documentation"))
    assert {DOCS / name for name in listed} == set(DOCS.rglob("*.md"))


# The references cover the code


@pytest.mark.parametrize("name", ["options.md", "commands.md", "api.md", "models.md"])
def test_the_generated_pages_are_current(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "37")
    make_page = runpy.run_path(str(ROOT / "scripts/make_reference.py"))["PAGES"][name]
    assert read(REFERENCE / name) == make_page(), "run python scripts/make_reference.py"


def test_every_option_is_documented():
    assert documented("options.md") == {*schema.PRETRAIN.options, *schema.FINETUNE.options}


def documented(page, heading=None):
    """The names in the first column of a page's tables, or of those in one section."""
    text = section(REFERENCE / page, heading)
    return {name for cell in re.findall(r"^\|([^|]*)", text, re.MULTILINE) for name in re.findall("`(.+?)`", cell)}


def strings(node):
    return {each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str)}


def calls(tree, suffix):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(suffix)]


def test_every_event_is_documented():
    events = set()
    for tree in (ast.parse(text) for text in map(read, SOURCES) if "record_event" in text):
        assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
        for name in (call.args[0] for call in calls(tree, "record_event")):
            values = [node.value for node in assignments if ast.unparse(node.targets[0]) == ast.unparse(name)]
            events.update(*map(strings, [name, *values]))
    assert events == documented("metrics.md", "Events")


def test_every_environment_variable_is_documented():
    """In a module that uses the environment, any string in capitals counts as a variable's name."""
    variables = set()
    for tree in (ast.parse(text) for text in map(read, SOURCES) if re.search(r"\b(environ|getenv)\b", text)):
        variables |= {text for text in strings(tree) if re.fullmatch(r"[A-Z]{3,}[A-Z0-9_]*|[A-Z]+_[A-Z0-9_]+", text)}
        variables |= {keyword.arg for call in calls(tree, "environ.update") for keyword in call.keywords}
    assert {"OPTIMIST_CACHE", "OPTIMIST_LAUNCHER_PID", "OMP_NUM_THREADS"} <= variables
    assert variables <= documented("metrics.md", "Environment variables")


def test_every_metric_is_documented(run, tune):
    write_jsonl("web.jsonl", sentences(10, 1))
    write_rows("quiz.jsonl", questions(4))
    flags = "--precision 16-mixed --log.diagnostics_interval 1 --log.diagnostics_per_layer --train.skip_steps 2"
    run("text", f"{flags} --train.z_loss 1e-4 --data.val_path.NAME web.jsonl")
    tune("quiz", "--train.max_steps 1 --data.val_path.NAME quiz.jsonl")
    logged = {name for folder in ("text", "quiz") for row in records(f"{folder}/metrics.jsonl") for name in row}
    logged = {re.sub(r"/[\w.]+\.weight$", "/NAME", name) for name in logged}
    assert documented("metrics.md", "Metrics") == logged | {
        "mfu",
        "aux_loss",
        "expert_load",
        "idle_experts",
    }  # these need a GPU, and experts
