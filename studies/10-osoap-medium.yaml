extends: 9-osoap-small.yaml
title: osoap at 1.8M parameters
base:
  model_config: {n_layer: 4, n_head: 4, n_embd: 176, intermediate_size: 464}
arms:
  SOAP: {optim.learning_rate: 0.005, model_config.init_std: 0.0226, optim.weight_decay: 0.04}
