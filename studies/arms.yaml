# The model, the data and the arms that the comparisons of optimizers share.
hint_quality: false
base:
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
  # Each study gives them the values that depend on its size.
  NorMuon:
    optim: {name: "studies/normuon.py:NorMuon", embedding_lr_ratio: 4, head_lr_ratio: 1.2, schedule: wsd,
      decay_fraction: 0.75, min_lr: 0}
    train.lr_warmup_fraction: 0.03
  SOAP:
    optim: {name: pytorch_optimizer.SOAP, embedding_lr_ratio: 8, head_lr_ratio: 2, beta2: 0.95, schedule: wsd,
      decay_fraction: 0.6, min_lr: 0, init_args: {precondition_frequency: 5, max_precondition_dim: 512}}
    train.lr_warmup_fraction: 0.05
  omuon: {optim.name: omuon}
  osoap: {optim.name: osoap}
  osoap with two momenta:
    optim.name: osoap
    optim.groups.blocks: {params: matrices, hint_method: "studies/two_momenta.py:two_momenta"}
primary:
  - osoap
  - osoap with two momenta
  - [osoap, SOAP]
  - [osoap with two momenta, SOAP]
  - [osoap with two momenta, osoap]
pairs:
  - [osoap, omuon]
  - [omuon, Muon]
  - [omuon, NorMuon]
  - [omuon, SOAP]
