# The cheating hint at 1, 4 and 8 times the batch, scaled down for a CPU.
# Source: studies/batch-sizes. Differences: trainit/gpt2-tiny, with learning rates and batch sizes to suit it.
extends: studies/batch-sizes
config: trainit/gpt2-tiny
base:
  train.max_steps: 120
  train.micro_batch_size: 32
  eval.max_samples: 512
arms:
  1x: {optim.learning_rate: 8e-3, train.global_batch_size: 8}
  4x: {optim.learning_rate: 1.6e-2, train.global_batch_size: 32}
  8x: {optim.learning_rate: 1.6e-2, train.global_batch_size: 64}
