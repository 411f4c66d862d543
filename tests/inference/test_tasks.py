"""lm-evaluation-harness through Optimist, against its own Hugging Face backend on the export."""

import json
from pathlib import Path

import pytest
import yaml
from conftest import assert_same_run, metrics, sentences, write_rows
from helpers import NOISY, on_ranks

pytestmark = pytest.mark.slow
TASKS = {
    "choice": dict(output_type="multiple_choice", doc_to_choice="{{choices}}", doc_to_target="answer", num_fewshot=1),
    "last_word": dict(output_type="loglikelihood", doc_to_target=" {{choices[answer]}}"),
    "rolling": dict(output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="{{text * 9}}"),
    "generation": dict(
        output_type="generate_until",
        doc_to_target="{{text}}",
        generation_kwargs=dict(until=["."], max_gen_toks=12),
        metric_list=[dict(metric="chrf")],
    ),
}
FLAGS = ["--tasks", ",".join(TASKS), "--include_path", "tasks"]


@pytest.fixture(autouse=True)
def tasks(monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(Path("datasets").resolve()))
    rows = [
        {"text": text, "choices": ["cat", "small green dog", "a"], "answer": len(text) % 3} for text in sentences(7)
    ]
    data = dict(data_files={"test": str(Path(write_rows("task.jsonl", rows)).resolve())}, cache_dir="datasets")
    Path("tasks").mkdir()
    for name, own in TASKS.items():
        task = dict(task=name, dataset_path="json", dataset_kwargs=data, test_split="test", doc_to_text="{{text[:-1]}}")
        Path(f"tasks/{name}.yaml").write_text(yaml.safe_dump(task | own))


def scores(results):
    pairs = ((task, name, value) for task, values in results.items() for name, value in values.items())
    return {
        f"tasks/{task}/{name.removesuffix(',none')}": value
        for task, name, value in pairs
        if "," in name and "stderr" not in name
    }


def scores_of_its_backend(folder, **options):
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager, arguments = TaskManager(include_path="tasks", include_defaults=False), f"pretrained={folder},dtype=float32"
    found = lm_eval.simple_evaluate(
        "hf", arguments, list(TASKS), device="cpu", task_manager=manager, bootstrap_iters=0, **options
    )
    return pytest.approx(scores(found["results"]), rel=1e-4)


def test_an_adapters_scores_are_those_of_its_export_also_during_training(tune, optimist):
    flags = "--lora.r 4 --lora.dropout 0.1 --data.chat_template chatml --eval.interval 4"
    tune("run", f"{flags} --eval.tasks {FLAGS[1]} --eval.include_path tasks")
    tune("plain", flags)
    assert_same_run("run", "plain", without=["tasks/"])
    optimist("export", "run", "exported")
    expected = scores_of_its_backend("exported")
    assert {name: value for name, value in metrics("run")[-1].items() if name.startswith("tasks/")} == expected
    for more, theirs in (
        ([], expected),
        (["--apply_chat_template"], scores_of_its_backend("exported", apply_chat_template=True)),
    ):
        output = optimist("evaluate", "run", *FLAGS, "--json", *more)
        found = scores(json.JSONDecoder().raw_decode(output)[0]["results"])
        assert found == theirs and len(found) == 8 and found["tasks/generation/chrf"] > 0
    assert "--eval.include_path" in optimist("finetune", "--resume=true", "--out_dir=run", status=2)


@pytest.mark.thorough
def test_sharded_ranks_take_part_and_a_pipeline_is_refused(run, tiny, optimist):
    flags = f"--eval.tasks {FLAGS[1]} --eval.include_path tasks --eval.task_limit 2 --eval.interval 3"
    layouts = {"fsdp": "--strategy fsdp", "tensor": "--tensor_parallel 2"}
    on_ranks(2, tiny, [(name, f"{flags} {layout}") for name, layout in layouts.items()])
    run("one", flags)
    for name in layouts:
        for ours, theirs in zip(metrics(name), metrics("one"), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-3)
    assert "1 with eval.tasks" in run("stages", f"{flags} {NOISY} --pipeline_parallel 2 --devices 2", status=2)
    assert "no task 'hellaswg'. Did you mean hellaswag" in optimist("evaluate", "one", "--tasks=hellaswg", status=2)


def test_a_baseline_is_paired_by_document_for_means_and_for_metrics_of_the_corpus(tune, optimist, base):
    tune("run", "--train.max_steps 20")
    found, ours, theirs = (
        json.JSONDecoder().raw_decode(optimist("evaluate", *words, *FLAGS, "--json"))[0]
        for words in (["run", "--baseline", "base"], ["run"], [base])
    )
    after, before = scores(ours["results"]), scores(theirs["results"])
    differences = {
        f"tasks/{task}/{name}": each for task, own in found["differences"].items() for name, each in own.items()
    }
    assert differences.keys() == after.keys() and Path(found["page"]).exists()
    for name, each in differences.items():
        assert each["difference"] == pytest.approx(after[name] - before[name], rel=1e-4, abs=1e-6)
        assert each["difference_low"] < each["difference"] < each["difference_high"] or not each["difference"]


def test_one_beam_is_greedy_and_a_task_that_runs_the_models_code_is_refused(optimist, base):
    task = yaml.safe_load(Path("tasks/generation.yaml").read_text())
    one_beam = task | {"task": "one_beam", "generation_kwargs": task["generation_kwargs"] | {"num_beams": 1}}
    Path("tasks/one_beam.yaml").write_text(yaml.safe_dump(one_beam))
    Path("tasks/marked.yaml").write_text(yaml.safe_dump(task | {"task": "marked", "unsafe_code": True}))
    output = optimist("evaluate", base, "--include_path=tasks", "--tasks=generation,one_beam", "--json")
    found = scores(json.JSONDecoder().raw_decode(output)[0]["results"])
    assert found["tasks/one_beam/chrf"] == found["tasks/generation/chrf"]
    assert "marked" in optimist("evaluate", base, "--include_path=tasks", "--tasks=marked", status=2)
