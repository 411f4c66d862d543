# For `optimist scaling`. Each optimizer has its derived settings. It takes about two hours on two cores.
title: Three sizes, untuned
sizes: [100K, 400K, 1.5M]
tokens_per_parameter: [2.5, 5, 10, 20]
base:
  model_config: {vocab_size: 1024, block_size: 64, norm_qk: true}
  train.z_loss: 1e-4
  optim.embedding_weight_decay: 0
  data.path: [corpora/kernel-manual.jsonl, corpora/language-manuals.jsonl]
  eval.max_samples: 4096
  compile: false
arms:
  AdamW: {optim.name: adamw}
  Muon: {optim.name: muon}
  omuon: {optim.name: omuon}
  osoap: {optim.name: osoap}
