"""Native experts: their products, their routers and their load."""

import litgpt.model
import numpy as np
import pytest
import tiny_models
import torch
from conftest import losses, weights
from helpers import ONE_STEP, build_model

from optimist.model.experts import load_balancing_losses
from optimist.model.native.catalog import named_fields
from optimist.model.native.config import make_config


def mixture(**fields):
    fields = named_fields("optimist-tiny") | dict(n_layer=1, n_embd=32, mlp_class_name="LLaMAMoE", n_expert=9) | fields
    return build_model(make_config(fields, 64), 8, seed=0).blocks[0].mlp


@pytest.mark.parametrize("fields", [dict(intermediate_size=16), dict(intermediate_size=13), dict(bias=True)])
def test_values_and_gradients_are_litgpts_also_with_idle_experts(fields):
    experts = mixture(n_expert_per_token=2, **fields)
    x = torch.randn(1, 3, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    results = [
        (y := forward(experts, x), torch.autograd.grad(y.square().sum(), [x, *experts.parameters()]))
        for forward in (type(experts).forward, litgpt.model.LLaMAMoE.forward)
    ]
    torch.testing.assert_close(*results)


def test_a_router_that_picks_one_expert_learns_and_changes_no_value():
    experts, x = mixture(n_expert_per_token=1), torch.randn(2, 8, 32)
    torch.testing.assert_close(experts(x), litgpt.model.LLaMAMoE.forward(experts, x))
    assert torch.autograd.grad(experts(x).square().sum(), experts.gate.weight)[0].abs().min() > 0


def test_the_load_balancing_loss_is_the_switch_transformers():
    # In the first layer both tokens go to expert 0, with a mean probability of 0.7: 2 experts x (1 x 0.7 + 0 x 0.3).
    first = torch.tensor([[0.8, 0.2], [0.6, 0.4]]).log()
    logits, samples = torch.stack([first, first.flip(1)]), [np.arange(2)]
    assert load_balancing_losses(logits, 1, samples, in_each_layer=True).item() == pytest.approx(1.4)
    assert load_balancing_losses(logits, 1, samples, in_each_layer=False).item() == pytest.approx(1.0)


def test_n_expert_alone_gives_experts_whose_load_is_balanced_and_logged(run):
    flags = "--model_config.n_expert 8 --train.max_steps 40"
    output = run("balanced", f"{flags} --model_config.router_aux_loss_coef 0.1")
    run("free", f"{flags} --model_config.router_aux_loss_coef 0")
    assert "active" in output and "transformer.h.0.mlp.experts.7.proj.weight" in weights("balanced")
    balanced, free = (np.mean(losses(name, "expert_load")[-10:]) for name in ("balanced", "free"))
    assert 1 < balanced < 0.7 * free and free <= 4
    run("default", f"--model_config.n_expert 4 {ONE_STEP}", status=75)
    run("default", "--model_config.n_expert 4 --resume true")
    assert min(losses("default", "aux_loss")) > 0.01 * 2 * 0.9
    assert "has no experts" in run("dense", f"{flags} --model_config.mlp_class_name LLaMAMLP", status=2)


def test_both_backends_log_the_same_load(run):
    tiny_models.build("mixtral", "model")
    for backend in ("native", "transformers"):
        run(backend, f"--model_name null --model_config null --initial_checkpoint_dir model --model_backend {backend}")
    assert losses("native", "expert_load")[0] == losses("transformers", "expert_load")[0] > 1
