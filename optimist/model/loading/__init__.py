"""From a model's name to its definition and its weights."""
