# OPT-175B's run 12.00 on 1,024 GPUs. Try `optimist plan` on it first, and give it a corpus with --data.path.
# Source: the reference script that its authors posted in an issue of github.com/facebookresearch/metaseq.
# Differences: gradients are reduced in fp32, and the global batch stays 1,024 on any number of GPUs, where rounding
# down on the 992 that the run had would make it 992. Name its 15 validation sets in data.val_path.
model_name: opt-175b
tokenizer_dir: openai-community/gpt2
seed: 1
devices: 8
num_nodes: 128
strategy: fsdp
tensor_parallel: 8
precision: 16-mixed
gradient_predivide: 32
loss_scale:
  initial: 4
  floor: 0.25
  applies_to: sum  # metaseq scales the summed loss. On the mean, a scale of 4 would leave fp16 gradients at zero
train:
  global_batch_size: 1024  # sequences: 2,097,152 tokens
  micro_batch_size: 8
  max_seq_length: 2048
  max_steps: 143_052  # 300B tokens, rounded up
  lr_warmup_steps: 2000
  activation_checkpointing: true
  save_interval: 250
  log_interval: 1
derive_defaults: false
optim:
  name: adamw
  learning_rate: 3e-5
  min_lr: 6e-6
  schedule: linear
  beta1: 0.9
  beta2: 0.95
  eps: 1e-8
  weight_decay: 0.1
  max_norm: 0.3
  skip_above_max_norm: false  # optional in the reference script
eval:
  interval: 1000
