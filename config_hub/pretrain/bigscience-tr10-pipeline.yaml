# BigScience's tr10 in its original layout, with four pipeline stages. Give it --data.path, --tokenizer_dir and devices.
# Source: pull request 20 of github.com/bigscience-workshop/bigscience. pretrain/bigscience-tr10 has the reasons.
# Differences: fsdp shards each stage's weights and optimizer state over its data-parallel ranks, in place of ZeRO-1.
model_name: gpt2
model_config:
  name: bigscience-tr10
  n_layer: 40
  n_embd: 5120
  n_head: 32
  vocab_size: 150_000
  padding_multiple: 256
  block_size: 2048
  init_std: 0.00884
  dropout: 0
  attention_dropout: 0
  embedding_dropout: 0
seed: 43
strategy: fsdp
tensor_parallel: 2
pipeline_parallel: 4
train:
  global_batch_size: 2048
  micro_batch_size: 1
  batch_ramp: [16, 16, 6_000_000]
  max_samples: 300_000_000
  lr_warmup_samples: 216_320
  lr_decay_samples: 126_953_125
derive_defaults: false
optim:
  name: adamw
  learning_rate: 1e-4
  min_lr: 6e-6
  schedule: cosine
  beta1: 0.9
  beta2: 0.95
  eps: 1e-8
  weight_decay: 0.1
  max_norm: 1
data:
  split_by: position
  split: 950,50,0
