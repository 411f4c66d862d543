# The confirmation at a size for a GPU, with eight times the batch. Each arm's beta1 is searched again with its rate.
extends: 5-confirm-small.yaml
title: Confirmation at 12M parameters
tune:
  max_trials: 7
  fields:
    optim.beta1: [0.6, 0.8, 0.9]
base:
  model_config: {n_layer: 6, n_head: 6, n_embd: 384, intermediate_size: 1024, block_size: 256, vocab_size: 2048}
  train: {global_batch_size: 64, micro_batch_size: 64, max_steps: 400, save_interval: null}
arms:
  adamw: {optim.learning_rate: 0.002}
  muon: {optim.learning_rate: 0.008}
  omuon without a hint: {optim.learning_rate: 0.008}
  omuon: {optim.learning_rate: 0.008}
