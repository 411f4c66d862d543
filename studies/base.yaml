# The development setting: a Llama of 0.22M parameters in its blocks, on 0.6M tokens of the Linux kernel's manual.
model_name: optimist-tiny
model_config: {n_layer: 2, n_head: 3, n_embd: 96, intermediate_size: 256, block_size: 64, vocab_size: 1024}
data:
  path: corpora/kernel-manual.jsonl
  split: 90,5,5
  split_by: position  # as in the published results. The documents are shuffled
train:
  global_batch_size: 32
  micro_batch_size: 32
  max_steps: 300
  lr_warmup_fraction: 0.05
optim:
  learning_rate: 8e-3
  min_lr: 0
  weight_decay: 0.1
  max_norm: 1
eval:
  max_iters: 16
compile: true
logger_name: none
