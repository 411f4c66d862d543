# What `optimist finetune` runs with no arguments: LoRA teaches SmolLM2-135M-Instruct a reply format, in two minutes.
# It also supplies the defaults of any run that names neither a model nor data.
# Source: the 40 built-in examples were written by a language model.
checkpoint_dir: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  r: 8
data:
  built_in: true
train:
  global_batch_size: 4
  epochs: 2
eval:
  max_new_tokens: 40
