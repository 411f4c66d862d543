attention_dropout: 0.0
dropout: 0.0
embedding_dropout: 0.0
init_std: 0.15
learned_positions: false
position_offset: 0
tie_embeddings: false
