# One change to omuon at a time, from the values that it was tuned to in 1-baselines.
title: Variants of omuon
config: base.yaml
seeds: 3
hint_quality: false
tune: {max_trials: 3, rate_factor: 1.5}
base:
  optim: {name: "studies/variants.py:Variant", learning_rate: 0.028, beta1: 0.8, schedule: linear, embedding_lr_ratio: 4}
arms:
  omuon: {}
  no hint: {optim.init_args.hint_weight: 0}
  hint of weight 3: {optim.init_args.hint_weight: 3}
  hint of learned weight: {optim.init_args.learns_weight: true}
  Q, K and V apart: {optim.init_args.qkv_apart: true}
  Polar Express: {optim.init_args.polar_express: true}
  even rows: {optim.init_args.even_rows: true}
  offset: {optim.init_args.offset_beta: 0.95, optim.learning_rate: 0.018}
