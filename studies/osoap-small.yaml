# The comparison on another corpus and five unused seeds. Each arm starts from its derived values, or SOAP from its
# tuned ones, and its learning rate is searched again.
title: osoap at 0.42M parameters
seeds: 5
hint_quality: false
match_baseline: primary
tune: {max_trials: 5, rate_factor: 1.6}
base:
  model_name: optimist-tiny
  model_config: {n_layer: 2, n_head: 3, n_embd: 96, intermediate_size: 256, block_size: 64, vocab_size: 1024}
  derive_defaults: true
  seed: 100
  data: {path: corpora/dictionary.jsonl, split: "90,5,5", split_by: position}
  train: {global_batch_size: 32, micro_batch_size: 32, max_steps: 300}
  eval: {max_iters: 16}
  compile: false
  logger_name: none
arms:
  adamw: {optim.name: adamw}
  muon: {optim.name: muon}
  SOAP:
    optim: {name: pytorch_optimizer.SOAP, learning_rate: 0.007, embedding_lr_ratio: 14, head_lr_ratio: 3.5, beta1: 0.72,
      beta2: 0.95, weight_decay: 0.03, schedule: wsd, decay_fraction: 0.6, min_lr: 0,
      init_args: {precondition_frequency: 2, max_precondition_dim: 512}}
    train.lr_warmup_fraction: 0.05
    model_config.init_std: 0.0306
  omuon: {optim.name: omuon}
  osoap without a hint: {optim.name: osoap, optim.hint_method: none}
  osoap: {optim.name: osoap}
primary: [osoap, [osoap, muon], [osoap, SOAP], [osoap, omuon], [osoap, osoap without a hint]]
