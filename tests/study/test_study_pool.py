from pathlib import Path

import pytest
import yaml
from conftest import finish, start

from optimist.study.compare import PROBE_STEPS

STOPS_IN_ITS_LAST_STEP = f"""
import os, pathlib, signal, time, torch

class Stopper(torch.optim.SGD):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        if self.steps == {PROBE_STEPS}:
            while not list(pathlib.Path("study").glob("runs/*/result.json")):
                time.sleep(0.05)
            time.sleep(1)  # the other worker now waits for a job, and holds the queue's lock
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(2)
        return super().step(closure)
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_a_study_stops_while_one_worker_is_idle_and_another_is_in_its_last_step(tiny):
    Path("stopper.py").write_text(STOPS_IN_ITS_LAST_STEP)
    arms = {"adamw": {"optim.name": "adamw"}, "stopper": {"optim.name": "stopper.py:Stopper"}}
    base = {"train.max_steps": 8, "data.split": "80,10,10", "optim.learning_rate": 0.02}
    Path("study.yaml").write_text(yaml.safe_dump(dict(config=str(tiny), base=base, arms=arms)))

    process = start("compare", "--config", "study.yaml", "--out_dir", "study", "--workers", 2)
    finish(process, 75, timeout=120)
    assert len(list(Path("study").glob("runs/*/result.json"))) == 2
