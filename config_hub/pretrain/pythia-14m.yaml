# pythia-14m on 1M tokens: about ten minutes on two cores. Give it a corpus with --data.path.
# Source: the model and tokenizer are EleutherAI's, as litgpt defines them.
# Differences: the batch and the length are those of our benchmark, not Pythia's.
model_name: pythia-14m
tokenizer_dir: EleutherAI/pythia-14m
train:
  global_batch_size: 16
  micro_batch_size: auto
  max_seq_length: 256
  max_tokens: 1e6
eval:
  interval: 50
  max_iters: 4
