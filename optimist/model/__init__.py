"""The backends, adapters, loading and generation."""
