"""Optional behavior around a training step."""
