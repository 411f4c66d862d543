# Every hint against none, scaled down for a CPU.
# Source: studies/hints. Differences: trainit/gpt2-tiny, with learning rates and batch sizes to suit it.
extends: studies/hints
config: trainit/gpt2-tiny
base:
  optim.learning_rate: 8e-3
tune:
  max_trials: 7
