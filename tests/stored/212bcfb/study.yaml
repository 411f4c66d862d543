title: Two arms
seeds: 3
tune: {max_trials: 3}
arms:
  adamw: {optim.name: adamw}
  sgd: {optim.name: sgd}
