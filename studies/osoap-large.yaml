# As osoap-medium.yaml, with fewer arms, seeds and steps. On a CPU without bf16 instructions, use 32-true.
# Each search starts below the derived learning rate, which is its third trial. SOAP's starts at AdamW's derived one.
title: osoap at 5.3M parameters
seeds: 3
hint_quality: false
match_baseline: primary
tune: {max_trials: 4, rate_factor: 1.6}
base:
  model_name: optimist-tiny
  model_config: {n_layer: 6, n_head: 4, n_embd: 256, intermediate_size: 688, block_size: 64, vocab_size: 1024}
  derive_defaults: true
  seed: 100
  data: {path: corpora/dictionary.jsonl, split: "90,5,5", split_by: position}
  train: {global_batch_size: 32, micro_batch_size: 32, max_steps: 100}
  eval: {max_iters: 16}
  precision: bf16-mixed
  compile: false
  logger_name: none
arms:
  adamw: {optim.name: adamw, optim.learning_rate: 0.0015}
  muon: {optim.name: muon, optim.learning_rate: 0.012126}
  SOAP:
    optim: {name: pytorch_optimizer.SOAP, learning_rate: 0.0024, embedding_lr_ratio: 14, head_lr_ratio: 3.5, beta1: 0.65,
      beta2: 0.95, weight_decay: 0.048, schedule: wsd, decay_fraction: 0.6, min_lr: 0,
      init_args: {precondition_frequency: 2, max_precondition_dim: 1000}}
    train.lr_warmup_fraction: 0.05
    model_config.init_std: 0.0188
  omuon: {optim.name: omuon, optim.learning_rate: 0.014376}
  osoap: {optim.name: osoap, optim.learning_rate: 0.014376}
primary: [osoap, [osoap, muon], [osoap, SOAP], [osoap, omuon]]
