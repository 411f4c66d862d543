# The cheating hint at 1, 4 and 8 times the batch, on GPT-2 124M. Give it the Pile with --data.path.
# Source: trainit's experiment (github.com/Luca-Mezger/trainit).
# Differences: learning rates are tuned, starting from trainit's, and runs are repeated over seeds.
title: Batch sizes under the cheating hint
config: trainit/gpt2-124m
base:
  optimizer: oftrl
  optim.hint_method: cheating
arms:
  1x: {train.global_batch_size: 4, optim.learning_rate: 3e-4}
  4x: {train.global_batch_size: 16, optim.learning_rate: 1.2e-3}
  8x: {train.global_batch_size: 32, optim.learning_rate: 2.4e-3}
