# Qwen2.5-7B, fully finetuned, for four 80 GB GPUs. Give it examples with --data.path.
# Source: the usual settings for full finetuning. The values are not tuned, and the memory is an estimate.
checkpoint_dir: Qwen/Qwen2.5-7B
data:
  max_truncated: 0.05
train:
  global_batch_size: 16
  max_seq_length: 2048  # for memory
  epochs: 1
  activation_checkpointing: true
optim:
  weight_decay: 0
