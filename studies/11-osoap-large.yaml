extends: 10-osoap-medium.yaml
title: osoap at 5.3M parameters
seeds: 3
base:
  model_config: {n_layer: 6, n_head: 4, n_embd: 256, intermediate_size: 688}
  train.max_steps: 100
arms:
  SOAP: {optim.learning_rate: 0.0062, optim.beta1: 0.65, model_config.init_std: 0.0188, optim.weight_decay: 0.048,
    optim.init_args.max_precondition_dim: 1000}
