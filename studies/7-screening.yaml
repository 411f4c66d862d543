# Other packages' optimizers, on a smaller model than base.yaml's. They start from AdamW's tuned values.
title: Screening of other optimizers
config: base.yaml
seeds: 3
hint_quality: false
tune:
  max_trials: 8
base:
  compile: false
  model_config: {n_embd: 64, n_head: 2, intermediate_size: 168, init_std: 0.0375}
  train: {global_batch_size: 16, max_steps: 200, lr_warmup_fraction: 0.05}
  eval: {max_samples: 512}
  optim: {learning_rate: 0.008, embedding_lr_ratio: 12, head_lr_ratio: 4, weight_decay: 0.024, beta1: 0.66,
    schedule: wsd, decay_fraction: 0.6}
arms:
  adamw:
    optim: {name: adamw}
    tune: {optim.beta1: [0.8], optim.head_lr_ratio: [2], optim.embedding_lr_ratio: [5], optim.beta2: [0.99]}
  SOAP:
    optim: {name: pytorch_optimizer.SOAP, beta1: 0.8, learning_rate: 0.012, embedding_lr_ratio: 5, head_lr_ratio: 2}
    tune: {optim.beta1: [0.9], optim.head_lr_ratio: [1], optim.embedding_lr_ratio: [2],
      optim.init_args.precondition_frequency: [3]}
  AdEMAMix:
    optim: {name: pytorch_optimizer.AdEMAMix, beta2: 0.95, beta3: 0.99, init_args: {alpha: 2}}
    tune: {optim.beta1: [0.4], optim.beta3: [0.95, 0.999], optim.init_args.alpha: [0.5]}
  schedule-free AdamW:
    optim: {name: schedulefree.AdamWScheduleFree, schedule: constant, learning_rate: 0.016, beta1: 0.9, beta2: 0.95}
    tune: {optim.beta1: [0.8], optim.head_lr_ratio: [2], optim.embedding_lr_ratio: [5], optim.beta2: [0.99]}
