# trainit's default run for a CPU: a GPT-2 of 0.17M parameters on Python's standard library, in seconds.
# Source: trainit/gpt2-124m.
# Differences: the sizes, the batch, the length, init_std, fp32, and a tokenizer trained on the data.
model_name: gpt2
model_config:
  n_layer: 2
  n_head: 2
  n_embd: 64
  block_size: 64
  vocab_size: 1024
  init_std: 0.08  # sqrt(2 / (5 x width)). GPT-2's 0.02 is for 768: at 64 it makes the final loss a matter of luck
  dropout: 0
  attention_dropout: 0
  embedding_dropout: 0
precision: 32-true
seed: 42
train:
  global_batch_size: 8
  micro_batch_size: 8
  max_steps: 500
  lr_warmup_fraction: 0.1  # as 5,000 of 50,000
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
data:
  built_in: true
  split: 90,5,5
eval:
  interval: 100
  max_iters: 64
