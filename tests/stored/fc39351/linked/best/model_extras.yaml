attention_dropout: 0.0
dropout: 0.0
embedding_dropout: 0.0
init_std: null
learned_positions: false
position_offset: 0
tie_embeddings: false
