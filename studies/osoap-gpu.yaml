# For one GPU. It repeats no data: 6.6M of the dictionary's 9M training tokens.
extends: osoap-small.yaml
title: osoap at 28M parameters
seeds: 3
tune: {max_trials: 5, rate_factor: 2}
base:
  model_config: {n_layer: 8, n_head: 8, n_embd: 512, intermediate_size: 1376, block_size: 256, vocab_size: 2048}
  train: {global_batch_size: 64, micro_batch_size: 64, max_steps: 400, save_interval: null}
arms:
  SOAP: {optim.learning_rate: 0.003, model_config.init_std: 0.0133, optim.weight_decay: 0.068,
    optim.init_args: {max_precondition_dim: 2000, precondition_frequency: 10}}
