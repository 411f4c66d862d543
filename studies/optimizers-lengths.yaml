# Other lengths than 20 tokens per parameter. Each has the batch size that --size gives it.
extends: arms.yaml
title: Shorter and longer runs
confirm_path: corpora/language-manuals.jsonl
seeds: 5
match_baseline: primary
primary: [osoap, [osoap, SOAP], [osoap with two momenta, osoap]]
tune:
  min_trials: 8
  max_trials: 8
  rate_factor: 1.8
  fields: {optim.beta1: [0.6, 0.88], optim.weight_decay: [0.07]}
base: {size: 100K, optim.weight_decay: 0.017, model_config.init_std: 0.053}
arms:
  NorMuon: {optim: {learning_rate: 0.03, beta1: 0.75}}
  SOAP: {optim: {learning_rate: 0.02, beta1: 0.77}}
sizes:
  0.1M at 2: {train.max_tokens: 200000}
  0.1M at 10: {train.max_tokens: 1000000}
  0.1M at 40: {train.max_tokens: 4000000}
