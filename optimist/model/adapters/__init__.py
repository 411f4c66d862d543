"""LoRA, QLoRA's 4-bit weights, and an adapter's base model."""
