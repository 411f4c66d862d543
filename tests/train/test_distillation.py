"""Distillation against transformers' logits, and against one process."""

import runpy
from pathlib import Path

import pytest
import torch
import transformers
from conftest import ROOT, assert_same_run, losses
from helpers import ONE_STEP, assert_agree, llama_style_tokenizer, on_ranks
from model_helpers import ROWS, build, loaded

import optimist as api
from optimist.kernels import divergence
from optimist.objectives import distillation

DISTILL = "--objective.name distill --objective.teacher"
ON_POLICY = "--objective.on_policy true --objective.max_new_tokens 5"


def divergences(student, teacher, examples, temperature=1.0, reverse=False):
    """The means of the KL and of the student's cross-entropy, with each example on its own."""
    terms, text = [], []
    for prompt, reply in examples:
        logits = [each(torch.tensor([prompt + reply[:-1]])).logits[0, -len(reply) :] for each in (teacher, student)]
        p, q = (torch.distributions.Categorical(logits=each / temperature) for each in logits)
        terms.append(torch.distributions.kl_divergence(*((q, p) if reverse else (p, q))))
        text.append(torch.nn.functional.cross_entropy(logits[1], torch.tensor(reply), reduction="none"))
    return torch.cat(terms).mean(), torch.cat(text).mean()


def gradient_norm(loss, model):
    return torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters()))).item()


@pytest.mark.parametrize(
    ("student", "teacher", "temperature", "weight"),
    [("llama", "gemma2", 1.0, 0.0), ("granite", "mamba", 2.0, 0.25), ("mamba", "llama", 1.0, 0.0)],
)
def test_the_divergence_and_its_gradient_are_transformers(finetune, monkeypatch, student, teacher, temperature, weight):
    monkeypatch.setattr(divergence, "LOGITS_PER_CHUNK", 320 * 7)
    build(student), build(teacher, "teacher")
    finetune("run", f"{DISTILL} teacher --objective.temperature {temperature} --objective.text_weight {weight}")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained("model"), loaded("model")
    examples = [(tokenizer.encode(row["prompt"]), tokenizer.encode(row["completion"] + "</s>")) for row in ROWS]
    kl, text = divergences(model, loaded("teacher"), examples, temperature)
    loss = (1 - weight) * temperature**2 * kl + weight * text
    found = [losses("run", name)[index] for name, index in [("kl", 0), ("val_kl", 0), ("val_loss", 0), ("loss", 1)]]
    assert found == pytest.approx([kl.item(), kl.item(), text.item(), loss.item()], abs=1e-4)
    assert losses("run", "grad_norm")[1] == pytest.approx(gradient_norm(loss, model), rel=1e-3)


@pytest.mark.parametrize("student", ["llama", "mamba"])
def test_on_policy_it_is_the_reverse_on_the_students_samples(finetune, monkeypatch, student):
    build(student), build("gemma2", "teacher")
    examples, pack = [], distillation.pack

    def keep(groups, tokens):
        examples.extend((row.ids, each.ids) for row, episodes in groups for each in episodes)
        return pack(groups, tokens)

    monkeypatch.setattr(distillation, "pack", keep)
    finetune("run", f"{DISTILL} teacher {ON_POLICY} --eval.initial_validation false")
    kl, _ = divergences(model := loaded("model"), loaded("teacher"), examples[:3], reverse=True)
    assert losses("run", "kl")[0] == pytest.approx(kl.item(), abs=1e-4)
    assert losses("run", "grad_norm")[0] == pytest.approx(gradient_norm(kl, model), rel=1e-3)


@pytest.fixture
def teacher(tune):
    tune("teacher", "--lora.r 2")
    return f"{DISTILL} teacher"


@pytest.mark.parametrize("flags", ["", f"{ON_POLICY} --lora.r 2"])
def test_it_learns_and_resumes_bit_for_bit(tune, optimist, teacher, monkeypatch, flags):
    flags = f"{teacher} --optim.learning_rate 3e-3 {flags}"
    assert "KL divergence from the teacher" in tune("whole", flags)
    assert losses("whole", "val_kl")[-1] < 0.8 * losses("whole", "val_kl")[0]
    tune("parts", f"{flags} {ONE_STEP}", status=75)
    assert "objective" in tune("parts", f"{flags} --resume true --objective.teacher whole", status=2)
    with monkeypatch.context() as patch:
        patch.chdir("whole")
        optimist("finetune", "--out_dir", "../parts", "--resume", "true")
    assert_same_run("whole", "parts")


def test_a_new_student_is_pretrained_with_its_teachers_tokenizer(run, base):
    flags = f"{DISTILL} {base.parent} --model_config.vocab_size 320 --data.mask_documents true"
    run("whole", flags)
    assert Path("whole/final/tokenizer.json").read_text() == (base / "tokenizer.json").read_text()
    assert losses("whole", "kl")[-1] < 0.7 * losses("whole", "kl")[0]
    run("parts", f"{flags} {ONE_STEP}", status=75)
    run("parts", f"{flags} --resume true")
    assert_same_run("whole", "parts")
    assert "only `optimist finetune`" in run("policy", f"{flags} {ON_POLICY}", status=2)


def test_another_vocabulary_of_the_same_size_is_refused(finetune):
    build("llama"), build("llama", "teacher")
    path = Path("teacher/tokenizer.json")
    path.write_text(path.read_text().replace('"a"', '"_a"').replace('"b"', '"a"').replace('"_a"', '"b"'))
    assert "'a' is 68 there, and 67 here" in finetune("run", f"{DISTILL} teacher", status=2)
    llama_style_tokenizer()
    Path("llama/tokenizer.json").replace(path)
    assert "another vocabulary" in finetune("run", f"{DISTILL} teacher", status=2)


def test_a_frozen_model_sees_packed_examples_apart(tiny_finetune, base):
    """Distilled into itself by the example, a model has nothing to learn."""
    objective = runpy.run_path(str(ROOT / "examples/second_model.py"))["MatchLogits"](base)
    args = api.load_config("finetune", tiny_finetune, overrides={"out_dir": "run", "train.max_steps": 1})
    api.finetune(args, objective=objective)
    assert losses("run")[1] == pytest.approx(0, abs=1e-8)


@pytest.mark.slow
def test_every_layout_gives_the_same_run(tune, tiny_finetune, teacher):
    common = f"{teacher} --optim.learning_rate 1e-3 --train.global_batch_size 11 --train.max_steps 4"
    cases = {"text": f"{common} --objective.text_weight 0.5", "policy": f"{common} {ON_POLICY}"}
    layouts = {"ddp": "--strategy ddp", "fsdp": "--strategy fsdp", "context": "--context_parallel 2"}
    runs = {f"{case}-{name}": f"{cases[case]} {flags}" for case in cases for name, flags in layouts.items()}
    flags = f"--config {tiny_finetune} --train.micro_batch_size 2"
    on_ranks(2, None, [(name, f"{flags} {own}") for name, own in runs.items()])
    for case, own in cases.items():
        tune(case, own)
    for name in runs:
        assert_agree(name, name.partition("-")[0])
