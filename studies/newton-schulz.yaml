# Whether a wide model can do with fewer Newton-Schulz steps.
title: Newton-Schulz steps at width 512
seeds: 3
hint_quality: false
tune: {max_trials: 4, rate_factor: 1.6}
base:
  model_name: optimist-tiny
  model_config: {n_layer: 2, n_head: 8, n_embd: 512, intermediate_size: 1376, block_size: 64, vocab_size: 1024}
  derive_defaults: true
  seed: 100
  data: {path: corpora/dictionary.jsonl, split: "90,5,5", split_by: position}
  train: {global_batch_size: 32, micro_batch_size: 32, max_steps: 100}
  eval: {max_iters: 16}
  optim.name: omuon
  compile: false
  logger_name: none
arms:
  five steps: {optim.init_args.ns_steps: 5}
  three steps: {optim.init_args.ns_steps: 3}
  two steps: {optim.init_args.ns_steps: 2}
