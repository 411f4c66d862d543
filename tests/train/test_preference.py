"""DPO and SimPO against TRL, against transformers' logits, and against one process."""

import math
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import assert_same_run, instructions, losses, write_rows
from helpers import ONE_STEP, assert_agree, on_ranks
from model_helpers import build

import optimist as api
from optimist.kernels.log_probabilities import sequence_log_probabilities
from optimist.model.native import naming
from optimist.objectives import reference

PAIRS = [
    {"prompt": "Which gas do leaves take in? ", "chosen": "Carbon dioxide.", "rejected": "Carbon monoxide, I think."},
    {"prompt": "2+5=", "chosen": "7", "rejected": "25"},
    {"prompt": "Owls ", "chosen": "hunt quietly at dusk.", "rejected": "bark"},
]
DPO = "--objective.name dpo --data.path pairs.jsonl"


@pytest.fixture(autouse=True)
def pairs():
    rows = [{"prompt": row["instruction"], "chosen": row["output"], "rejected": "a stone"} for row in instructions(30)]
    write_rows("pairs.jsonl", rows)


def trl_trainer(name, model):
    import datasets
    import transformers
    import trl
    from trl.experimental import cpo

    options = dict(output_dir="trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
    given = dict(train_dataset=datasets.Dataset.from_list(PAIRS))
    given["processing_class"] = transformers.AutoTokenizer.from_pretrained("model")
    if name == "dpo":
        reference = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
        return trl.DPOTrainer(model, reference, trl.DPOConfig(**options), **given)
    given["processing_class"].bos_token = None  # this trainer would add one, which the tokenizer does not
    return cpo.CPOTrainer(model, cpo.CPOConfig(loss_type="simpo", cpo_alpha=0, simpo_gamma=0.4, **options), **given)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "simpo"])
def test_losses_and_gradients_are_trls(name):
    """At the third step, when the model has left its reference."""
    import transformers

    build("llama", rows=PAIRS)
    seen = {}

    class Record(api.Callback):
        def on_before_optimizer_step(self, trainer, metrics):
            for kind, value_of in {"weights": torch.detach, "grads": lambda param: param.grad}.items():
                tensors = {key: value_of(param).clone() for key, param in trainer.parameters.items()}
                seen[kind] = naming.to_transformers("llama", trainer.model.config, tensors)
            seen.update(metrics)

    options = {"checkpoint_dir": "model", "data": {"path": "rows.jsonl", "split": "1,0"}, "out_dir": "run"}
    options |= {"objective": {"name": name, "beta": 0.3, **({"gamma": 0.4} if name == "simpo" else {})}}
    options |= {"train": {"max_steps": 3, "global_batch_size": 3, "micro_batch_size": 2}, "eval.max_new_tokens": 0}
    options |= {"optim": {"learning_rate": 1e-4, "max_norm": None}, "logger_name": "none"}
    api.finetune(api.load_config("finetune", overrides=options), callbacks=[Record()])

    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    model.load_state_dict(seen["weights"], strict=False)
    trainer = trl_trainer(name, model)
    loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    assert seen["loss"] == pytest.approx(loss.item(), abs=1e-4) and abs(seen["loss"] - math.log(2)) > 0.01
    torch.testing.assert_close(seen["grads"], {key: p.grad for key, p in model.named_parameters()}, atol=1e-4, rtol=0)
    theirs = (trainer._metrics if name == "dpo" else trainer._stored_metrics)["train"]
    for ours, key in {
        "accuracy": "accuracies",
        "margin": "margins",
        "chosen": "chosen",
        "rejected": "rejected",
    }.items():
        assert seen[f"reward_{ours}"] == pytest.approx(float(theirs[f"rewards/{key}"][0]), abs=1e-4)


@pytest.mark.parametrize(("softcap", "kernel"), [(3.0, "torch"), (None, "torch"), (None, "onednn")])
@pytest.mark.parametrize("trains_head", [False, True])
def test_log_probabilities_have_the_gradients_of_the_full_logits(trains_head, softcap, kernel):
    torch.manual_seed(0)
    hidden, layer = torch.randn(1, 9, 8, requires_grad=True), torch.nn.Linear(8, 20).requires_grad_(trains_head)
    targets, head = (
        torch.tensor([[-100, 3, 4, -100, 5, 6, 7, 8, -100]]),
        api.Head(layer, softcap, scale=0.5, kernel=kernel),
    )
    terms = -F.cross_entropy(head(hidden)[0], targets[0], reduction="none")
    expected = torch.stack([terms[:3].sum(), terms[:0].sum(), terms[3:].sum()]).double()
    found = sequence_log_probabilities(hidden, head, targets.numpy(), [2, 0, 4])
    inputs, weights = [hidden, *(layer.parameters() if trains_head else ())], torch.tensor([0.3, 1, -2.0]).double()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, weights), torch.autograd.grad(expected, inputs, weights)
    )


METHODS = {
    "full": "--model_config.dropout 0.2",
    "lora": "--lora.r 2 --lora.head true",
    "qlora": "--lora.r 2 --quantize bnb.nf4 --precision bf16-mixed",
    "transformers": "--lora.r 2 --model_backend transformers",
    "new tokens": "--lora.r 2 --data.chat_template chatml",
}


@pytest.mark.parametrize("flags", METHODS.values(), ids=METHODS)
def test_it_starts_at_ln_2_learns_and_resumes_bit_for_bit(tune, flags):
    output = tune("whole", f"{DPO} {flags}")
    assert losses("whole")[:2] == [None, pytest.approx(math.log(2), abs=1e-5)]
    assert losses("whole", "val_loss")[-1] < math.log(2) - 0.02 and losses("whole", "val_accuracy")[-1] > 0.8
    assert "23 pairs to train on" in output and "perplexity" not in output
    assert ("Scoring every pair" in output) == ("lora" not in flags or "chatml" in flags)
    tune("parts", f"{DPO} {flags} {ONE_STEP}", status=75)
    assert "Scoring every pair" not in tune("parts", f"{DPO} {flags} --resume true")
    assert_same_run("whole", "parts")


def test_the_reference_is_the_tuned_adapter_and_not_its_base(tune, optimist):
    optimist("export", tune("first", "--lora.r 2") and "first", "adapter", "--format", "peft")
    optimist("export", "first", "merged")
    tune("again", f"{DPO} --lora.r 2 --checkpoint_dir first/final")
    tune("merged-again", f"{DPO} --lora.r 2 --checkpoint_dir merged")
    assert losses("again")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert losses("again")[1:] == pytest.approx(losses("merged-again")[1:], abs=1e-4)


def test_a_peft_adapter_that_is_trained_further_is_its_own_reference(finetune, optimist):
    build("llama")
    finetune("first", "--lora.r 2")
    optimist("export", "first", "adapter", "--format", "peft")
    write_rows("rows.jsonl", PAIRS)
    assert "Scoring every pair" in finetune("second", "--objective.name dpo", model="adapter")
    assert losses("second")[1] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("model_type", ["mamba", "gemma2", "granite"])
def test_a_shared_prompt_gives_each_reply_its_own_log_probability(finetune, model_type):
    """SimPO's first reward is β times the mean log-probability, which transformers gives for each reply alone."""
    from model_helpers import loaded, loss_of

    build(model_type, rows=PAIRS[:1])
    finetune(
        "run", "--objective.name simpo --objective.beta 1 --train.global_batch_size 1 --model_backend transformers"
    )
    for side in ("chosen", "rejected"):
        rows = [{"prompt": PAIRS[0]["prompt"], "completion": PAIRS[0][side]}]
        assert -losses("run", f"reward_{side}")[0] == loss_of(loaded("model"), rows=rows)


@pytest.mark.slow
def test_every_layout_gives_the_same_run(tune, tiny_finetune):
    layouts = {"ddp": "--strategy ddp", "fsdp": "--strategy fsdp", "tensor": "--tensor_parallel 2"}
    cases = {"full": f"{DPO} --train.micro_batch_size 2", "lora": f"{DPO} --train.micro_batch_size 2 --lora.r 2"}
    runs = {f"{case}-{name}": f"{cases[case]} {flags}" for case in cases for name, flags in layouts.items()}
    del runs["lora-tensor"]
    Path("0.jsonl").symlink_to("pairs.jsonl"), Path("1.jsonl").symlink_to(write_rows("other.jsonl", PAIRS * 4))
    federated = "--objective.name dpo --data.path {rank}.jsonl --strategy federated --train.round_steps 2"
    lines = [(name, f"--config {tiny_finetune} {flags}") for name, flags in (runs | {"federated": federated}).items()]
    on_ranks(2, None, lines)
    for case, flags in cases.items():
        tune(case, f"{flags} --train.micro_batch_size 5")
    for name in runs:
        assert_agree(name, name.partition("-")[0])
    assert losses("federated")[1] == pytest.approx(math.log(2), abs=1e-5) and losses("federated")[-1] < 0.69


def test_bad_pairs_are_refused_or_named(tune, optimist, tiny_finetune):
    assert "needs a chosen and a rejected reply" in tune("run", "--objective.name dpo", status=2)
    assert "dpo has no such setting" in tune("run", f"{DPO} --objective.gamma 1", status=2)
    write_rows("pairs.jsonl", [PAIRS[0] | {"rejected": ""}, PAIRS[1] | {"rejected": "7"}, PAIRS[2]])
    output = optimist("finetune", "--config", tiny_finetune, *DPO.split(), "--data.split=1,1", "--preview")
    assert "dropped 1 example with no reply" in output and "have the same tokens" in output
    assert "Pair 2, rejected" in output and "⟦bark<|endoftext|>⟧" in output and "Carbon" not in output


def test_ctrl_c_ends_the_scoring_of_the_reference_at_once(tune, monkeypatch):
    calls, score = [], reference.score

    def interrupt(*arguments):
        calls.append(arguments)
        signal.raise_signal(signal.SIGINT)
        return score(*arguments)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    with monkeypatch.context() as patch:
        patch.setattr(reference, "score", interrupt)
        tune("run", DPO, status=130)
    signal.signal(signal.SIGINT, previous)
    assert len(calls) == 1
    tune("run", f"{DPO} --resume auto")
    assert losses("run")[1] == pytest.approx(math.log(2))
