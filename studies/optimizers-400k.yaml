extends: arms.yaml
title: 0.4M parameters at 20 tokens per parameter
confirm_path: corpora/language-manuals.jsonl
seeds: 6
match_baseline: [omuon]
tune:
  min_trials: 8
  max_trials: 8
  rate_factor: 1.8
  fields: {optim.beta1: [0.7, 0.9], optim.weight_decay: [0.1]}
base: {size: 400K, optim.weight_decay: 0.0294, model_config.init_std: 0.0306}
arms:
  AdamW: {optim: {learning_rate: 0.0078, embedding_lr_ratio: 14, head_lr_ratio: 3.2}}
  NorMuon: {optim: {learning_rate: 0.0171, beta1: 0.812}}
  SOAP: {optim: {learning_rate: 0.012, beta1: 0.834}}
