# Adam against discounted FTRL, scaled down for a CPU.
# Source: studies/ftrl. Differences: trainit/gpt2-tiny, with learning rates and batch sizes to suit it.
extends: studies/ftrl
config: trainit/gpt2-tiny
arms:
  adamw: {optim.learning_rate: 8e-3}
  ftrl: {optim.learning_rate: 1e-3}
