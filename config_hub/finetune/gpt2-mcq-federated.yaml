# finetune/gpt2-mcq in federated rounds, with goldfish loss. Give two files: --data.path '[one.jsonl, two.jsonl]'.
# Source: DISCO's medical finetuning (github.com/epfml/disco, pull request 1111).
# Differences: as finetune/gpt2-mcq. The batch is the total over the participants, and the round's length is ours.
# Across machines, start one process on each with torchrun, and set --devices 1 --num_nodes N.
strategy: federated
devices: 2
checkpoint_dir: openai-community/gpt2
data:
  shape: choice
  split: 90,10
  max_truncated: 0.05
train:
  global_batch_size: 8
  max_seq_length: 512
  epochs: 1
  round_steps: 10
  goldfish_k: 4
optim:
  name: adamw
  learning_rate: 1e-5  # 1e-3 has caused loss spikes
  weight_decay: 0  # which makes it Adam
  max_norm: 1
eval:
  interval: 100
