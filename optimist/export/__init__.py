"""Writes a model for other tools, and checks what they read back."""
