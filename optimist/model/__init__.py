"""Model backends, LoRA and quantization, the fused loss, loading and generation."""
