# Adam against discounted FTRL on GPT-2 124M. Give it the Pile with --data.path.
# Source: trainit's experiment (github.com/Luca-Mezger/trainit).
# Differences: learning rates are tuned, starting from trainit's, and runs are repeated over seeds.
title: Adam against discounted FTRL
config: trainit/gpt2-124m
arms:
  adamw: {optimizer: adamw}
  ftrl: {optimizer: ftrl}
