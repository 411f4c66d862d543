# Qwen2.5-7B, with LoRA, for one 40 GB GPU. Give it examples with --data.path.
# Source: QLoRA's advice to adapt every matrix (Dettmers et al., 2023).
# The values are not tuned, and the memory is an estimate.
checkpoint_dir: Qwen/Qwen2.5-7B
lora:
  r: 16
data:
  max_truncated: 0.05
train:
  global_batch_size: 16
  max_seq_length: 2048  # for memory
  epochs: 1
  activation_checkpointing: true
optim:
  weight_decay: 0
