# TinyLlama 1.1B on 3T tokens. Give it a corpus with --data.path.
# Source: litgpt's recipe. Differences: the micro-batch size depends on your hardware, and norms get no weight decay.
model_name: tiny-llama-1.1b
tokenizer_dir: TinyLlama/TinyLlama-1.1B-intermediate-step-1431k-3T
train:
  global_batch_size: 512
  micro_batch_size: auto
  max_seq_length: 2048
  max_tokens: 3e12
  lr_warmup_steps: 2000
derive_defaults: false
optim:
  name: adamw
  learning_rate: 4e-4
  min_lr: 4e-5
  schedule: cosine
  beta1: 0.9
  beta2: 0.95
  weight_decay: 0.1
  max_norm: 1
