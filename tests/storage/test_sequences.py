import pytest
from command_sequences import run_sequences


@pytest.mark.slow
def test_random_sequences_of_commands_lose_nothing(s3):
    outcomes = run_sequences(commands=60, seed=0, s3=s3)
    assert {outcome for _, outcome in outcomes} >= {"done", "refused", "killed"}
    assert {kind for kind, _ in outcomes} >= {"train", "extend", "branch", "adapt", "export", "copy", "move"}
