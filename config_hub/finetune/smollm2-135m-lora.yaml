# SmolLM2-135M, with LoRA, for a CPU or any GPU. Give it examples with --data.path.
# Source: QLoRA's advice to adapt every matrix (Dettmers et al., 2023). The values are not tuned.
checkpoint_dir: HuggingFaceTB/SmolLM2-135M
lora:
  r: 16
train:
  global_batch_size: 8
  epochs: 1
optim:
  weight_decay: 0
