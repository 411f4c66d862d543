"""Optimist: a language-model trainer on Lightning Fabric and litgpt."""

__version__ = "0.1.0"
