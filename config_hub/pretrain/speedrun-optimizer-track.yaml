# The batch, context, data and validation of modded-nanogpt's optimizer track. Run it where fineweb10B/ has its shards.
# Source: records/track_3_optimization in github.com/KellerJordan/modded-nanogpt. The goal there is a loss of 3.28.
# Differences: the model is a Llama of the same depth, width and heads, with QK norm and soft-capped logits. The
# track's has ReLU² in place of SwiGLU, biases, a norm after the embedding, another rotary embedding and attention
# scale, another form of the cap, and output projections that start at zero. The optimizer's settings are derived, and
# not the track's. So a loss from here cannot be entered as a record. It has not been run at this size.
model_config:
  label: speedrun-optimizer-track
  n_layer: 12
  n_embd: 768
  n_head: 6
  intermediate_size: 2048  # as many parameters as the track's MLP of 3,072
  vocab_size: 50304
  block_size: 1024
  norm_class_name: RMSNorm
  mlp_class_name: LLaMAMLP
  bias: false
  parallel_residual: false
  rotary_percentage: 1.0
  norm_qk: true
  final_logit_softcapping: 15.0
tokenizer_dir: openai-community/gpt2
train:
  global_batch_size: 512
  micro_batch_size: auto
  max_steps: 3250  # what tuned Muon needs on the track
data:
  path: fineweb10B/fineweb_train_*.bin
  val_path: fineweb10B/fineweb_val_*.bin
  shuffle: false
eval:
  interval: 125
  max_samples: 10240  # the first 10,485,760 tokens
  shuffle: false
