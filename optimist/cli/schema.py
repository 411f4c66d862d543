"""The recipes' schemas, under the names that the first release gave them."""

from optimist.config.schema import FINETUNE, PRETRAIN

__all__ = ["FINETUNE", "PRETRAIN"]
