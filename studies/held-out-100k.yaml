# Each arm's best trial of tuning-100k.yaml, on a corpus that nothing was tuned on.
extends: arms-100k.yaml
title: 0.1M parameters, 20 tokens per parameter, held-out corpus
seeds: 7
tune.max_trials: 1
match_baseline: primary
base:
  data.path: corpora/language-manuals.jsonl
  seed: 100
arms:
  AdamW: {optim: {learning_rate: 0.03432, embedding_lr_ratio: 10.6, head_lr_ratio: 2.43}}
  Muon: {optim: {learning_rate: 0.0568}}
  NorMuon: {optim: {learning_rate: 0.07185}}
  SOAP: {optim: {learning_rate: 0.032, weight_decay: 0.004}}
  omuon: {optim: {learning_rate: 0.06704, weight_decay: 0.07}}
  osoap without a hint: {optim: {learning_rate: 0.0419, beta1: 0.6, weight_decay: 0.004}}
  osoap: {optim: {learning_rate: 0.06704, weight_decay: 0.004}}
  osoap with two momenta: {optim: {learning_rate: 0.0419, beta1: 0.6, weight_decay: 0.004}}
  "AdamW, derived": {optim.name: adamw}
  "osoap, derived": {optim.name: osoap}
primary:
  - osoap
  - osoap with two momenta
  - [osoap, SOAP]
  - [osoap with two momenta, SOAP]
  - [osoap with two momenta, osoap]
pairs:
  - [osoap, osoap without a hint]
  - [osoap, omuon]
  - ["osoap, derived", osoap]
