"""Any `nn.Module` from token ids to logits: optimist pretrain --model_factory examples/factory.py:make_model"""

from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.gru = nn.LayerNorm(width), nn.GRU(width, width, batch_first=True)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        x = x + self.gru(self.norm(x))[0]
        return x + self.mlp(x)


class RecurrentLM(nn.Module):
    def __init__(self, vocab_size, width, layers):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab_size)

    def forward(self, input_ids):
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def make_model(vocab_size, max_seq_length=128, width=64, layers=2):
    """The run supplies the first two. `--model_config.width 128` sets another."""
    return RecurrentLM(vocab_size, width, layers)
