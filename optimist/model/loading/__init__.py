"""From a model's name to its spec and its weights."""
