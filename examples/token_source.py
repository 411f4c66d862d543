"""A token source: trains on token ids that are already in an array, which could be a memory-mapped file."""

import hashlib

import numpy as np

import optimist


class ArraySource(optimist.TokenSource):
    document_ends = None  # so data.split divides it by tokens

    def __init__(self, ids):
        self.ids = ids
        self.max_token_id = int(ids.max())  # the vocabulary's size follows from it, unless the model states one
        self.fingerprint = hashlib.sha256(ids[:: max(1, len(ids) // 4096)].tobytes()).hexdigest()

    def __len__(self):
        return len(self.ids)

    def read(self, start, stop):
        return self.ids[start:stop]


def main(args):
    # A walk around a circle of 100 ids, one or two forward at random. The best possible loss is ln 2 = 0.69.
    ids = np.random.default_rng(0).integers(1, 3, 500_000).cumsum() % 100
    return optimist.pretrain(args, dataset=ArraySource(ids.astype(np.uint16)))


if __name__ == "__main__":
    main(optimist.load_config("pretrain", overrides={"train.max_steps": 100}))
