"""An objective: cross-entropy plus PaLM's z-loss, which keeps the softmax's normalizer near 1."""

import torch
import torch.nn.functional as F

import optimist


class ZLoss(optimist.Objective):
    def __init__(self, weight):
        self.weight = weight

    def identity(self):
        return {"z_loss": self.weight}  # a run then refuses to resume with another weight

    def loss(self, hidden, head, batch, grad_scale):
        targets = torch.as_tensor(batch.targets, device=hidden.device)
        is_target = targets != optimist.IGNORE_INDEX
        logits = head(hidden[is_target]).float()
        # Return sums, not means: the trainer divides by the target tokens of the whole global batch.
        cross_entropy = F.cross_entropy(logits, targets[is_target], reduction="sum")
        z_loss = logits.logsumexp(-1).square().sum()
        return cross_entropy + self.weight * z_loss, {"cross_entropy": cross_entropy, "z_loss": z_loss}


def main(args):
    return optimist.pretrain(args, objective=ZLoss(1e-4))


if __name__ == "__main__":
    main(optimist.load_config("pretrain", overrides={"train.max_steps": 100}))
