title: Schedules for omuon
config: base.yaml
seeds: 3
hint_quality: false
tune: {max_trials: 3}
base:
  optim: {name: omuon, learning_rate: 0.032, beta1: 0.8, embedding_lr_ratio: 4}
arms:
  cosine: {optim.schedule: cosine}
  wsd: {optim.schedule: wsd, optim.learning_rate: 0.016}
  linear: {optim.schedule: linear}
