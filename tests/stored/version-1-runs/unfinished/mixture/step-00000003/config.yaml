format_version: 1
model_name: optimist-tiny
model_config:
  n_layer: 1
  n_head: 2
  n_embd: 4
  intermediate_size: 8
  vocab_size: 257
  dropout: 0.1
tokenizer_dir: null
out_dir: unfinished/mixture
resume: auto
fresh_optimizer: false
reset_data_position: false
precision: null
accelerator: auto
devices: auto
num_nodes: 1
strategy: auto
shard_size: null
tensor_parallel: 1
gradient_predivide: null
compile: false
seed: 42
deterministic: false
logger_name: none
train:
  save_interval: 1000
  log_interval: 1
  global_batch_size: 5
  micro_batch_size: 2
  lr_warmup_steps: 2
  epochs: null
  max_tokens: null
  max_steps: 8
  max_seq_length: 16
  tie_embeddings: null
  max_samples: null
  max_time: 1.0e-09
  lr_warmup_fraction: null
  lr_warmup_samples: null
  lr_decay_steps: null
  lr_decay_samples: null
  batch_ramp: null
  activation_checkpointing: false
  goldfish_k: 3
  round_steps: null
  keep_checkpoints: 1
  save_in_background: true
  skip_steps: 5
  stall_timeout: 1800.0
  max_skipped_steps: 20
optim:
  name: oftrl
  learning_rate: 0.02
  min_lr: null
  embedding_lr_ratio: null
  head_lr_ratio: null
  weight_decay: 0.1
  beta1: null
  beta2: null
  max_norm: 1.0
  skip_above_max_norm: false
  schedule: cosine
  decay_power: null
  decay_fraction: null
  beta3: null
  eps: null
  eps_root: null
  hint_method: null
  cheat_batch: null
  random_scaling: exponential
  state_bits: null
  lr_scaling: null
  reference_batch_size: null
  init_args: null
data:
  path:
  - path: text-0.jsonl
    weight: 2
  - path: text-1.jsonl
    weight: 1
  val_path: null
  split: null
  format: auto
  text_column: text
  encoding: utf-8
  quoted: true
  shuffle: true
  cache_dir: null
eval:
  interval: 2
  max_iters: 2
  initial_validation: false
  final_validation: true
  max_samples: null
  part: val
  max_new_tokens: 0
  keep_best: null
  patience: 9
log:
  project: null
  run: null
  group: null
  diagnostics_interval: null
loss_scale:
  initial: 65536.0
  floor: 1.0
  window: 2000
  applies_to: mean
guard:
  enabled: false
  window: 50
  threshold: 6.0
  patience: 5
  max_rollbacks: 3
  lr_factor: 1.0
federated:
  weighting: tokens
  outer_optimizer: null
  outer_learning_rate: 0.7
  outer_momentum: 0.9
initial_checkpoint_dir: null
