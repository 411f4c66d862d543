# Cheating against FTRL at eight times the batch, on GPT-2 124M. Give it the Pile with --data.path.
# Source: trainit's experiment (github.com/Luca-Mezger/trainit).
# Differences: learning rates are tuned, starting from trainit's, and runs are repeated over seeds.
# AdamW at twice the batch is added: it spends the second gradient in the ordinary way.
title: Accumulation of 8
config: trainit/gpt2-124m
base:
  precision: 32-true
  train.global_batch_size: 32
primary: [[cheating, ftrl], [cheating, adamw-2x-batch]]
arms:
  ftrl: {optimizer: ftrl, optim.learning_rate: 2.4e-3}
  cheating: {optimizer: oftrl, optim.hint_method: cheating, optim.learning_rate: 2.4e-3}
  adamw-2x-batch: {optimizer: adamw, optim.learning_rate: 2.4e-3, train.global_batch_size: 64}
