# The tokens of osoap-small.yaml in batches four times as large, where less noise should favor a hint.
title: osoap with a large batch
seeds: 5
hint_quality: false
match_baseline: primary
tune: {max_trials: 5, rate_factor: 1.6}
base:
  model_name: optimist-tiny
  model_config: {n_layer: 2, n_head: 3, n_embd: 96, intermediate_size: 256, block_size: 64, vocab_size: 1024}
  derive_defaults: true
  seed: 100
  data: {path: corpora/dictionary.jsonl, split: "90,5,5", split_by: position}
  train: {global_batch_size: 128, micro_batch_size: 32, max_steps: 75}
  eval: {max_iters: 4}
  compile: false
  logger_name: none
arms:
  adamw: {optim.name: adamw}
  osoap without a hint: {optim.name: osoap, optim.hint_method: none}
  osoap: {optim.name: osoap}
primary: [osoap, [osoap, osoap without a hint]]
