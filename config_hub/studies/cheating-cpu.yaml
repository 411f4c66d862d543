# The cheating hint against AdamW at the same and at twice the batch, scaled down for a CPU.
# Source: studies/cheating. Differences: trainit/gpt2-tiny, with learning rates and batch sizes to suit it.
extends: studies/cheating
config: trainit/gpt2-tiny
arms:
  adamw: {optim.learning_rate: 8e-3}
  cheating: {optim.learning_rate: 8e-3}
  adamw-2x-batch: {optim.learning_rate: 8e-3, train.global_batch_size: 16, train.micro_batch_size: 16}
