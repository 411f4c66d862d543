"""The presets. `optimist presets` lists them, and `--config` takes their names."""
