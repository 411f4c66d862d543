# Adam against discounted FTRL, at a CPU's size.
# Source: studies/ftrl. Departures: trainit/gpt2-tiny, with rates and batches to suit it.
extends: studies/ftrl
config: trainit/gpt2-tiny
arms:
  adamw: {optim.learning_rate: 8e-3}
  ftrl: {optim.learning_rate: 1e-3}
