"""Parameter groups, other people's optimizers, and `check-optimizer`."""

import copy
import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import pytorch_optimizer
import schedulefree
import torch
from conftest import assert_same_run, losses, weights
from helpers import ONE_STEP, assert_same_curve, on_ranks, written

import optimist
from args import OptimArgs
from optimist.optimizers.contract import Problem
from optimist.optimizers.elementwise import why_not_elementwise

MUON, SOAP = "torch.optim.Muon", "pytorch_optimizer.SOAP"
ADAMW = OptimArgs(name="adamw", learning_rate=1e-5, weight_decay=0.02)
ADEMAMIX, SCHEDULE_FREE = "pytorch_optimizer.AdEMAMix", "schedulefree.AdamWScheduleFree"
GROUPS = "--optim.groups.vectors.name sgd --optim.groups.mlp.params *.mlp.* --optim.groups.mlp.hint_method cheating"


def by_hand(problem, optimizers, steps=15):
    for _ in range(steps):
        problem.model.zero_grad()
        problem.loss().backward()
        for optimizer in optimizers:
            optimizer.step()
    return problem.weights()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (SOAP, pytorch_optimizer.SOAP),
        (ADEMAMIX, pytorch_optimizer.AdEMAMix),
        (SCHEDULE_FREE, schedulefree.AdamWScheduleFree),
    ],
)
def test_a_class_trains_as_it_does_alone_with_its_own_betas(name, kind):
    args = OptimArgs(name=name, learning_rate=0.01, weight_decay=0)
    alone = Problem(ADAMW)
    optimizer = kind(alone.model.parameters(), lr=0.01, weight_decay=0)
    getattr(optimizer, "train", lambda: None)()
    torch.testing.assert_close(Problem(args).train(15).weights(), by_hand(alone, [optimizer]), rtol=0, atol=0)


def test_weight_decay_is_decoupled_in_a_third_party_class_and_reaches_a_group_of_vectors():
    args = OptimArgs(name=ADEMAMIX, learning_rate=0.1, weight_decay=0.5, groups={"vectors": {"weight_decay": 2}})
    problem = Problem(args)
    before = problem.weights()
    (0 * problem.loss()).backward()
    problem.optimizer.step(1.0)
    torch.testing.assert_close(problem.weights(), {n: w * (0.8 if "bias" in n else 0.95) for n, w in before.items()})


def test_torchs_muon_takes_the_blocks_matrices_and_adamw_the_rest():
    alone = Problem(ADAMW)
    matrix, *others = alone.model.parameters()
    options = dict(lr=0.01, weight_decay=0)
    expected = by_hand(
        alone,
        [torch.optim.Muon([matrix], **options), torch.optim.AdamW(others, betas=(0.9, 0.95), fused=True, **options)],
    )
    found = Problem(OptimArgs(name=MUON, learning_rate=0.01, weight_decay=0)).train(15).weights()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_each_group_gets_its_optimizer_and_inherits_only_what_fits():
    groups = {
        "first": {"params": "0.w*", "lr_ratio": 3, "beta2": 0.5},
        "vectors": {"name": "sgdm", "learning_rate": 0.1},
    }
    args = OptimArgs(name="adamw", learning_rate=0.01, beta1=0.7, weight_decay=0, groups=groups)
    alone = Problem(ADAMW)
    first, first_bias, second, second_bias = alone.model.parameters()
    optimizers = [
        torch.optim.AdamW([first], 0.03, (0.7, 0.5), weight_decay=0),
        torch.optim.AdamW([second], 0.01, (0.7, 0.95), weight_decay=0),
        torch.optim.SGD([first_bias, second_bias], 0.1, momentum=0.9),
    ]
    problem = Problem(args)
    problem.optimizer.set_learning_rate(0.01)
    torch.testing.assert_close(problem.train(15).weights(), by_hand(alone, optimizers), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--optim.groups.embedding.name adamw", "Did you mean embeddings?"),
        ("--optim.groups.a.params * --optim.groups.vectors.name sgd", "an earlier group has them all"),
        ("--optim.groups.head.name sgd --optim.groups.head.beta2 0.5", "sgd has no such setting"),
        ("--optim.groups.head.beta1 2", "optim.groups.head.beta1"),
        ("--optim.groups.head.rate 2", "not one of a group's settings"),
        ("--optim.groups.head.hint_method junk", "unknown hint 'junk'"),
        ("--optim.hint_args.gamma 1", "cannot apply"),
    ],
)
def test_a_group_that_cannot_work_is_refused(run, flags, problem):
    assert problem in run("out", flags, status=2)


@pytest.mark.parametrize("flags", [*(f"--optim.name {name}" for name in (MUON, SOAP, ADEMAMIX, SCHEDULE_FREE)), GROUPS])
def test_it_descends_and_resumes_exactly(run, flags):
    flags += " --train.max_steps 14 --log.diagnostics_interval 4"
    run("whole", f"{flags} --eval.interval 3")
    run("parts", f"{flags} --eval.interval 3 {ONE_STEP}", status=75)
    run("parts", f"{flags} --resume true")
    assert_same_run("whole", "parts")
    assert losses("whole")[-1] < losses("whole")[0] - 0.2


def test_a_schedule_free_run_validates_and_saves_its_evaluation_weights_and_trains_undisturbed(tiny):
    class Keep(optimist.Callback):
        def on_step_end(self, trainer, metrics):
            model, optimizer = copy.deepcopy((trainer.model, trainer.optimizer))
            self.training = copy.deepcopy(model.state_dict())
            optimizer.eval()
            self.evaluation = model.state_dict()

    def train(out_dir, interval):
        overrides = {
            "optim.name": SCHEDULE_FREE,
            "out_dir": out_dir,
            "eval.interval": interval,
            "train.save_interval": interval,
        }
        return optimist.pretrain(optimist.load_config("pretrain", tiny, overrides=overrides), callbacks=[keep])

    keep = Keep()
    train("often", 1)
    outcome = train("once", None)
    assert losses("often") == losses("once")
    saved = weights("once")
    assert all(saved[name].equal(keep.evaluation[name]) for name in saved)
    assert not saved["lm_head.weight"].equal(keep.training["lm_head.weight"])
    frozen = {"initial_checkpoint_dir": "once", "optim.learning_rate": 0, "train.max_steps": 1, "out_dir": "frozen"}
    assert optimist.pretrain(optimist.load_config("pretrain", tiny, overrides=frozen)).val_loss == outcome.val_loss


@pytest.mark.parametrize(
    ("name", "is_elementwise"),
    [(ADEMAMIX, True), (SCHEDULE_FREE, True), ("pytorch_optimizer.Lion", True), ("optim.OMuon", True)]
    + [(name, False) for name in (MUON, SOAP, "torch.optim.Adafactor", "pytorch_optimizer.Lamb")],
)
def test_a_trial_tells_whether_an_optimizer_is_elementwise(name, is_elementwise):
    assert (why_not_elementwise(dataclasses.replace(ADAMW, name=name)) is None) == is_elementwise


@pytest.mark.slow
def test_elementwise_classes_groups_and_divergences_work_on_shards(run, tiny):
    written("h.py", HINTS)
    runs = {
        "ademamix": f"--optim.name {ADEMAMIX} --optim.eps 1e-4",
        "free": f"--optim.name {SCHEDULE_FREE} --eval.interval 2 --train.save_interval 3 --optim.eps 1e-4",
        "groups": f"{GROUPS} --log.diagnostics_interval 2 --log.diagnostics_per_layer --optim.eps 1e-4",
    }
    refused = [("soap", f"--optim.name {SOAP}"), ("norm", "--optim.hint_method h.py:normalized")]
    lines = [*runs.items(), *refused, ("nan", "--optim.hint_method h.py:nan_at_3")]
    output = on_ranks(2, tiny, [(f"{name}-2", f"{flags} --strategy fsdp") for name, flags in lines], errors=3)
    assert output.count("does not work element by element") == 2 and "at step 3, the hint h.py:nan_at_3 of" in output
    for name, flags in runs.items():
        run(name, flags)
        assert_same_curve(name, f"{name}-2")
    shutil.rmtree("free-2/final")
    run("branch", f"{runs['free']} --resume free-2/step-00000003")
    assert losses("branch") == pytest.approx(losses("free")[3:], abs=1e-5)


HINTS = """
import torch
from optim import OFTRL

calls = []
def normalized(grad): return grad / grad.norm()
def in_place(grad): return grad.mul_(2)
def nothing(grad): pass
def nan_at_3(grad, step): return grad.where(step != 3, torch.nan)
def by_shape(grad): return grad * (1 if grad.ndim == 2 else -30)
def fine(grad, variance, gamma=0.5): return gamma * grad / (1 + variance)

class Misspelled(OFTRL):
    @staticmethod
    def update(g, h, s, c):
        s.momentun = g
        return -c.lr * g

class Ascends(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr, maximize=True)

class Counts(torch.optim.SGD):
    steps = 0
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for param in group["params"]:
                param.data -= 10 * group["lr"] * param.grad / self.steps

sums = {}
def in_a_global(grad, step):
    sums[grad.shape] = grad + (0.5 * sums.get(grad.shape, 0) if step > 1 else 0)
    return sums[grad.shape]

class KeepsAnObject(torch.optim.SGD):
    def step(self):
        super().step()
        self.state[self.param_groups[0]["params"][0]]["steps"] = range(3)
"""


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("h.py:in_place", "leaves its inputs alone"),
        ("h.py:nothing", "returns a tensor like the gradient"),
        ("h.py:Misspelled", "writes only declared state"),
        ("h.py:Ascends", "descends"),
        ("h.py:Counts", "resumes exactly"),
        pytest.param("h.py:in_a_global", "resumes exactly", marks=pytest.mark.slow),
        ("h.py:KeepsAnObject", "resumes exactly"),
        pytest.param("h.py:normalized", "gives the same result sharded", marks=pytest.mark.slow),
        pytest.param("h.py:by_shape", "gives the same result fused", marks=pytest.mark.slow),
    ],
)
def test_check_optimizer_names_what_is_broken(optimist, name, broken):
    written("h.py", HINTS)
    assert f"breaks the contract: {broken}" in optimist("check-optimizer", name, status=1)


@pytest.mark.parametrize(
    "words",
    [
        "adamw",
        MUON,
        SOAP,
        pytest.param("h.py:fine --optim.name omuon --optim.hint_args.gamma 1 --compile", marks=pytest.mark.slow),
    ],
)
def test_check_optimizer_passes_what_keeps_the_contract(optimist, words):
    written("h.py", HINTS)
    assert "keeps the contract" in optimist("check-optimizer", *words.split())


def test_check_optimizer_and_a_run_refuse_bad_input(optimist, run):
    written("h.py", HINTS)
    assert "defines no 'missing'" in optimist("check-optimizer", "h.py:missing", status=2)
    assert "only --optim.*" in optimist("check-optimizer", "adamw", "--seed", 1, status=2)
    assert "modifies its input `grad`" in run("out", "--optim.hint_method h.py:in_place", status=2)
    assert "checkpoint" not in [json.loads(line)["event"] for line in Path("out/events.jsonl").read_text().splitlines()]
