# The model and the starting settings that tuning-100k.yaml and held-out-100k.yaml share. A run has 20 tokens per parameter.
hint_quality: false
base:
  size: 100K
  model_config: {vocab_size: 1024, block_size: 64, norm_qk: true}
  train.z_loss: 1e-4
  optim.embedding_weight_decay: 0
  data: {path: corpora/kernel-manual.jsonl, split: "90,5,5"}
  eval.max_samples: 4096
  compile: false
  logger_name: none
arms:
  AdamW: {optim.name: adamw}
  Muon: {optim.name: muon}
  # These two have no derived settings. NorMuon starts from Muon's, and SOAP from AdamW's with higher rates.
  NorMuon:
    optim: {name: "studies/normuon.py:NorMuon", learning_rate: 0.0355, embedding_lr_ratio: 4, head_lr_ratio: 1.2,
      beta1: 0.733, weight_decay: 0.017, schedule: wsd, decay_fraction: 0.75, min_lr: 0}
    train.lr_warmup_fraction: 0.03
    model_config.init_std: 0.053
  SOAP:
    optim: {name: pytorch_optimizer.SOAP, learning_rate: 0.02, embedding_lr_ratio: 8, head_lr_ratio: 2, beta1: 0.765,
      beta2: 0.95, weight_decay: 0.017, schedule: wsd, decay_fraction: 0.6, min_lr: 0,
      init_args: {precondition_frequency: 5, max_precondition_dim: 512}}
    train.lr_warmup_fraction: 0.05
    model_config.init_std: 0.053
  omuon: {optim.name: omuon}
  osoap without a hint: {optim.name: osoap, optim.hint_method: none}
  osoap: {optim.name: osoap}
  osoap with two momenta:
    optim.name: osoap
    optim.groups.blocks: {params: matrices, hint_method: "studies/two_momenta.py:two_momenta"}
