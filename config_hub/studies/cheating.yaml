# Is a perfect hint worth a second gradient? On GPT-2 124M. Give it the Pile with --data.path.
# Source: trainit's experiment (github.com/Luca-Mezger/trainit).
# Differences: learning rates are tuned, starting from trainit's, and runs are repeated over seeds.
# AdamW at twice the batch is added: it spends the second gradient in the ordinary way.
title: The cheating hint
config: trainit/gpt2-124m
primary: [[cheating, adamw], [cheating, adamw-2x-batch]]
arms:
  adamw: {optimizer: adamw}
  cheating: {optimizer: oftrl, optim.hint_method: cheating}
  adamw-2x-batch: {optimizer: adamw, train.global_batch_size: 8}
