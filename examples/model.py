"""A model of your own: a stack of torch's transformer layers."""

import torch
from torch import nn

import optimist


class Block(nn.TransformerEncoderLayer):
    def __init__(self, width):
        super().__init__(width, nhead=4, dim_feedforward=4 * width, dropout=0.0, batch_first=True, norm_first=True)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.size(1), x.device, x.dtype)
        return super().forward(x, mask, is_causal=True)


class TinyLM(optimist.CausalLM):
    def __init__(self, vocab_size=512, max_seq_length=128, width=64, layers=2):
        super().__init__()
        self.vocab_size, self.max_seq_length = vocab_size, max_seq_length
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(max_seq_length, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, vocab_size, bias=False)

    def forward(self, input_ids, head_fn):
        x = self.tokens(input_ids) + self.positions.weight[: input_ids.size(1)]
        for block in self.blocks:
            x = block(x)
        # The objective applies the output layer itself, so that the full logits never have to exist.
        return head_fn(self.norm(x), optimist.Head(self.output))


def main(args):
    torch.manual_seed(args.seed)
    return optimist.pretrain(args, model=TinyLM())


if __name__ == "__main__":
    main(optimist.load_config("pretrain", overrides={"train.max_steps": 100}))
