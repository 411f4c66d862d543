"""A preconditioner can amplify the rounding errors in which layouts differ."""

import pytest
from conftest import losses

RUN = "--optim.name osoap --optim.learning_rate 0.02 --model_config.n_embd 64 --train.max_steps 30"


def test_the_loss_curve_does_not_depend_on_the_micro_batch(run):
    for size in (2, 8):
        run(f"by-{size}", f"{RUN} --train.global_batch_size 8 --train.micro_batch_size {size}")
    assert losses("by-2") == pytest.approx(losses("by-8"), abs=1e-4)
