"""A strategy: data parallelism that sends gradients in fp16, which halves the traffic between devices."""

from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import optimist


class CompressedDataParallel(optimist.DataParallel):
    def setup(self, model, initialize):
        parameters = super().setup(model, initialize)
        if self.ddp is not None:
            self.ddp.register_comm_hook(None, fp16_compress_hook)
        return parameters


def main(args):
    return optimist.pretrain(args, strategy=CompressedDataParallel)


if __name__ == "__main__":
    # With two devices this script runs twice, once for each rank.
    main(optimist.load_config("pretrain", overrides={"train.max_steps": 100, "devices": 2}))
