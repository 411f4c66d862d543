# Finds the settings for held-out-100k.yaml. Its two fresh seeds are only a spot check.
extends: arms-100k.yaml
title: Tuning at 0.1M parameters
seeds: 2
confirm_best: 1
tune:
  min_trials: 11
  max_trials: 11
  rate_factor: 1.6
  fields: {optim.beta1: [0.6, 0.88], optim.weight_decay: [0.004, 0.07]}
