# Every hint against none, at a CPU's size.
# Source: studies/hints. Departures: trainit/gpt2-tiny, with rates and batches to suit it.
extends: studies/hints
config: trainit/gpt2-tiny
base:
  optim.learning_rate: 8e-3
tune:
  max_trials: 7
