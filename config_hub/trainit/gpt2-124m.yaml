# trainit's default run: GPT-2 124M with AdamW and exponential random scaling. Give it the Pile with --data.path.
# Source: github.com/Luca-Mezger/trainit, a fork of ZQZCalin/trainit.
# Differences: documents are packed, the embedding is padded to 50,304 rows, and validation is added.
model_name: gpt2
model_config:
  dropout: 0
  attention_dropout: 0
  embedding_dropout: 0
tokenizer_dir: openai-community/gpt2
precision: 16-mixed
seed: 42
train:
  global_batch_size: 4
  micro_batch_size: 4
  max_seq_length: 1024
  max_steps: 50_000
  lr_warmup_steps: 5_000
derive_defaults: false
optim:
  name: adamw
  learning_rate: 1e-3
  min_lr: 0
  schedule: linear
  beta1: 0.9
  beta2: 0.999
  weight_decay: 0
  max_norm: 10
  random_scaling: exponential
