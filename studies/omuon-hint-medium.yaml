extends: omuon-hint-small.yaml
title: Confirmation at 1.8M parameters
base:
  model_config: {n_layer: 4, n_head: 4, n_embd: 176, intermediate_size: 464}
