# GPT-2, fully finetuned on multiple-choice questions. Give it MedQA, MedMCQA, MMLU or text records with --data.path.
# Source: DISCO's medical finetuning (github.com/epfml/disco, pull request 1111).
# Differences: the loss covers the answer only, and the learning rate warms up and decays.
checkpoint_dir: openai-community/gpt2
data:
  shape: choice
  split: 90,10
  max_truncated: 0.05
train:
  global_batch_size: 8
  max_seq_length: 512
  epochs: 1
optim:
  name: adamw
  learning_rate: 1e-5  # 1e-3 has caused loss spikes
  weight_decay: 0  # which makes it Adam
  max_norm: 1
eval:
  interval: 100
