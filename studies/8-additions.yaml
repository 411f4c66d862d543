# One addition to osoap at a time, from its derived values.
title: Additions to osoap
config: base.yaml
seeds: 5
hint_quality: false
tune: {max_trials: 3, rate_factor: 1.5}
base:
  compile: false
  model_config: {n_embd: 64, n_head: 2, intermediate_size: 168, init_std: 0.0375}
  train: {global_batch_size: 16, max_steps: 200, lr_warmup_fraction: 0.03}
  eval: {max_samples: 512}
  optim: {name: "studies/additions.py:Variant", learning_rate: 0.0316, embedding_lr_ratio: 3, head_lr_ratio: 1.2,
    weight_decay: 0.024, beta1: 0.66, schedule: wsd, decay_fraction: 0.75}
arms:
  osoap: {}
  look-ahead: {optim.init_args.look_ahead: 0.3}
  cautious decay: {optim.init_args.cautious_decay: true, optim.weight_decay: 0.05}
  averaging: {optim.init_args.average_from: 170, optim.min_lr: 0.004}
  both sides: {optim.name: "studies/preconditioners.py:TwoSided"}
  preconditioned embedding: {optim.name: "studies/preconditioners.py:WithEmbedding"}
  three Newton-Schulz steps: {optim.init_args.ns_steps: 3}
  QK norm: {model_config.norm_qk: true}
  soft cap: {model_config.final_logit_softcapping: 15}
