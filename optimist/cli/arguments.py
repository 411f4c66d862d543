"""`parse`, under the name that the first release gave it."""

from optimist.config.parse import parse

__all__ = ["parse"]
