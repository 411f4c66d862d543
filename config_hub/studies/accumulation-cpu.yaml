# Cheating against FTRL at eight times the batch, scaled down for a CPU.
# Source: studies/accumulation. Differences: trainit/gpt2-tiny, with learning rates and batch sizes to suit it.
extends: studies/accumulation
config: trainit/gpt2-tiny
base:
  train.max_steps: 120
  train.micro_batch_size: 32
  train.global_batch_size: 64
  eval.max_samples: 512
arms:
  ftrl: {optim.learning_rate: 2e-3}
  cheating: {optim.learning_rate: 1.6e-2}
  adamw-2x-batch: {optim.learning_rate: 1.6e-2, train.global_batch_size: 128}
