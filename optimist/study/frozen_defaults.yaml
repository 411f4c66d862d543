# The default of each option when it was first released. A run's name covers the options that differ from these.
# Add an option when it is released. Never change a value: that would rename cached runs, or reuse stale ones.
model_name: null
model_config: null
tokenizer_dir: null
out_dir: null
resume: false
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
compile: auto
kernel: torch
seed: 42
deterministic: false
logger_name: tensorboard
initial_checkpoint_dir: null
derive_defaults: false
train: {save_interval: 1000, log_interval: 1, global_batch_size: 64, micro_batch_size: 4, lr_warmup_steps: 100,
  epochs: null, max_tokens: null, max_steps: null, max_seq_length: null, tie_embeddings: null, max_samples: null,
  max_time: null, lr_warmup_fraction: null, lr_warmup_samples: null, lr_decay_steps: null, lr_decay_samples: null,
  batch_ramp: null, activation_checkpointing: false, goldfish_k: null, round_steps: null, keep_checkpoints: 5,
  save_in_background: true, skip_steps: null, stall_timeout: 1800.0, max_skipped_steps: 20}
optim: {name: adamw, learning_rate: 1.0e-05, min_lr: null, embedding_lr_ratio: null, head_lr_ratio: null,
  weight_decay: 0.02, beta1: null, beta2: null, max_norm: null, skip_above_max_norm: false, schedule: cosine,
  decay_power: null, decay_fraction: null, beta3: null, eps: null, eps_root: null, hint_method: null,
  cheat_batch: null, random_scaling: null, state_bits: null, lr_scaling: null, reference_batch_size: null,
  init_args: null}
data: {path: null, val_path: null, split: null, format: auto, text_column: text, encoding: utf-8,
  quoted: true, shuffle: true, cache_dir: null, split_by: position}
eval: {interval: 1000, max_iters: 100, initial_validation: false, final_validation: true, max_samples: null,
  part: val, max_new_tokens: 100, keep_best: null, patience: null, weight_by: tokens}
log: {project: null, run: null, group: null, diagnostics_interval: null}
loss_scale: {initial: 65536.0, floor: 1.0, window: 2000, applies_to: mean}
guard: {enabled: false, window: 50, threshold: 6.0, patience: 5, max_rollbacks: 3, lr_factor: 1.0}
federated: {weighting: tokens, outer_optimizer: null, outer_learning_rate: 0.7, outer_momentum: 0.9}
