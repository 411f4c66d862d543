# pythia-14m on 1M tokens: about ten minutes on two cores. Give it a corpus with --data.path.
# Source: the model and tokenizer are EleutherAI's, as litgpt defines them.
# Differences: the batch and the length are those of our benchmark, not Pythia's. The optimizer is tuned for 0.5M
# tokens of English, and untested on far longer runs.
model_name: pythia-14m
tokenizer_dir: EleutherAI/pythia-14m
train:
  global_batch_size: 16
  micro_batch_size: auto
  max_seq_length: 256
  max_tokens: 1e6
  lr_warmup_fraction: 0.03
optim:
  name: omuon
  learning_rate: 0.048
  embedding_lr_ratio: 8
  head_lr_ratio: 0.35
  beta1: 0.7
  eps: 2e-6
  schedule: wsd
  decay_fraction: 0.5
  min_lr: 0
  weight_decay: 0.03
  max_norm: 1
eval:
  interval: 50
  max_iters: 4
