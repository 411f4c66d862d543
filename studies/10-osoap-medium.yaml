# No arm is tuned again. SOAP's values from the small model are scaled by the rule that derives the others'.
extends: 9-osoap-small.yaml
title: osoap at 1.8M parameters
tune: {min_trials: 1, max_trials: 1}
base:
  model_config: {n_layer: 4, n_head: 4, n_embd: 176, intermediate_size: 464}
  train.max_steps: 200
arms:
  SOAP: {optim.learning_rate: 0.0059, optim.beta1: 0.657, model_config.init_std: 0.0226, optim.weight_decay: 0.04}
