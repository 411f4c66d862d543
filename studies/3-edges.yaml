# In 1-baselines the lowest beta1 and AdamW's longest warmup won. This extends each winner's search past those edges.
title: Past the edges of the first grid
config: base.yaml
seeds: 3
hint_quality: false
tune:
  max_trials: 9
  fields:
    optim.beta1: [0.6]
    optim.weight_decay: [0.3]
base:
  optim: {beta1: 0.8, embedding_lr_ratio: 4}
arms:
  adamw:
    optim: {name: adamw, learning_rate: 0.004, weight_decay: 0.01, schedule: wsd}
    train.lr_warmup_fraction: 0.2
    tune: {train.lr_warmup_fraction: [0.4]}
  muon:
    optim: {name: muon, learning_rate: 0.016, beta2: 0.99, schedule: wsd}
    tune: {train.lr_warmup_fraction: [0.01]}
  omuon:
    optim: {name: omuon, learning_rate: 0.032, schedule: linear}
    tune: {train.lr_warmup_fraction: [0.01]}
primary: [omuon, [omuon, muon]]
