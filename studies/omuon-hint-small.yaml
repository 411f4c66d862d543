# Whether the hint helps omuon. Each arm starts from settings that were tuned on the kernel's manual, and only its
# learning rate is searched again, on another corpus and five unused seeds.
title: Confirmation at 0.42M parameters
config: base.yaml
seeds: 5
hint_quality: false
match_baseline: primary
tune: {max_trials: 4}
base:
  seed: 100
  data.path: corpora/dictionary.jsonl
  optim: {embedding_lr_ratio: 4}
  train.lr_warmup_fraction: 0.01
arms:
  adamw:
    optim: {name: adamw, learning_rate: 0.004, beta1: 0.6, weight_decay: 0.01, schedule: wsd}
    train.lr_warmup_fraction: 0.2
  muon:
    optim: {name: muon, learning_rate: 0.016, beta1: 0.6, beta2: 0.99, schedule: wsd}
  omuon without a hint:
    optim: {name: omuon, learning_rate: 0.016, beta1: 0.8, schedule: linear, hint_method: none}
  omuon:
    optim: {name: omuon, learning_rate: 0.016, beta1: 0.8, schedule: linear}
primary: [omuon, [omuon, muon], [omuon, omuon without a hint]]
