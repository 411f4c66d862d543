"""Faster forms of the loss and of some layers. Each equals the plain one, up to rounding."""
