"""An objective with a second model: the squared error between two models' logits (Ba and Caruana, 2014)."""

import sys

import torch

import optimist


class MatchLogits(optimist.Objective):
    def __init__(self, checkpoint):
        self.teacher, self.is_set_up = optimist.FrozenModel(checkpoint), False

    def identity(self):
        return {"teacher": self.teacher.fingerprint()}

    def setup(self, trainer, data):
        self.teacher.check_vocabulary(data.tokenizer)
        self.teacher.setup(trainer)
        self.is_set_up = True

    def loss(self, hidden, head, batch, grad_scale):
        is_target = torch.as_tensor(batch.targets != optimist.IGNORE_INDEX, device=hidden.device)
        logits = head(hidden[is_target]).float()
        if not self.is_set_up:  # a trial pass, whose gradients are dropped
            return logits.sum(), {}
        wanted = self.teacher.run(batch, lambda hidden, head: head(hidden[is_target]).float())
        return (logits - wanted).square().mean(-1).sum(), {}


if __name__ == "__main__":
    optimist.finetune(optimist.load_config("finetune"), objective=MatchLogits(sys.argv[1]))
