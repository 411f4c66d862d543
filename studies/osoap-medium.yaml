# SOAP starts from its values for the small model, scaled by the rule that derives the others'.
# On a CPU without bf16 instructions, use 32-true.
extends: osoap-small.yaml
title: osoap at 1.8M parameters
base:
  model_config: {n_layer: 4, n_head: 4, n_embd: 176, intermediate_size: 464}
  train.max_steps: 160
  precision: bf16-mixed
arms:
  SOAP: {optim.learning_rate: 0.0064, optim.beta1: 0.65, model_config.init_std: 0.0226, optim.weight_decay: 0.04}
