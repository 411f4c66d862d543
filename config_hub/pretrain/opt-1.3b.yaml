# OPT-1.3B on 300B tokens. Give it a corpus with --data.path.
# Source: github.com/facebookresearch/metaseq. Differences: the strategy and the precision depend on your hardware.
model_name: opt-1.3b
tokenizer_dir: openai-community/gpt2
seed: 1
train:
  global_batch_size: 512  # sequences: 1,048,576 tokens
  micro_batch_size: auto
  max_seq_length: 2048
  max_tokens: 300e9
  lr_warmup_samples: 183_105  # 375M tokens
derive_defaults: false
optim:
  name: adamw
  learning_rate: 2e-4  # decays to a tenth of this
  schedule: linear
  beta1: 0.9
  beta2: 0.95
  eps: 1e-8
  weight_decay: 0.1
  max_norm: 1
