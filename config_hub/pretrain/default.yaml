# What `optimist pretrain` runs with no arguments: a small Llama on Python's standard library, in a few minutes.
# It also supplies the model, batch and length of any run that names no model.
model_name: optimist-tiny
data:
  built_in: true
train:
  global_batch_size: 16
  micro_batch_size: 16
  max_seq_length: 128
  max_steps: 600
eval:
  interval: 100
  max_iters: 12
