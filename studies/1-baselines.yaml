# AdamW, NAdam, Muon and omuon, each with the same number of trials.
title: Baselines
config: base.yaml
seeds: 3
hint_quality: false
tune:
  max_trials: 20
  fields:
    train.lr_warmup_fraction: [0.2]
    optim.beta1: [0.8, 0.95]
    optim.beta2: [0.99]
    optim.weight_decay: [0.01]
    optim.schedule: [wsd, linear]
arms:
  adamw: {optim.name: adamw}
  adamw, three rates:
    optim.name: adamw
    tune: &rates {optim.embedding_lr_ratio: [4, 16], optim.head_lr_ratio: [0.5, 2]}
  nadam: {optim.name: nadam}
  muon: {optim.name: muon, optim.learning_rate: 0.016, tune: *rates}
  omuon: {optim.name: omuon, optim.learning_rate: 0.016, tune: *rates}
primary: [omuon, [omuon, muon]]
