extends: arms.yaml
title: 0.1M parameters at 20 tokens per parameter
confirm_path: corpora/language-manuals.jsonl
seeds: 7
match_baseline: primary
tune:
  min_trials: 11
  max_trials: 11
  rate_factor: 1.6
  fields: {optim.beta1: [0.6, 0.88], optim.weight_decay: [0.004, 0.07]}
base: {size: 100K, optim.weight_decay: 0.017, model_config.init_std: 0.053}
arms:
  AdamW: {optim: {learning_rate: 0.0106, embedding_lr_ratio: 10.6, head_lr_ratio: 2.43}}
  NorMuon: {optim: {learning_rate: 0.0355, beta1: 0.733}}
  SOAP: {optim: {learning_rate: 0.02, beta1: 0.765}}
  osoap without a hint: {optim.name: osoap, optim.hint_method: none}
pairs:
  - [osoap, omuon]
  - [omuon, Muon]
  - [osoap, osoap without a hint]
