# SmolLM2-135M, fully finetuned, for a CPU or any GPU. Give it examples with --data.path.
# Source: the usual settings for full finetuning. The values are not tuned.
checkpoint_dir: HuggingFaceTB/SmolLM2-135M
train:
  global_batch_size: 8
  epochs: 1
optim:
  weight_decay: 0
