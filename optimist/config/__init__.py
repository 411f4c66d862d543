"""From presets, files and flags to checked arguments. Nothing here imports torch."""
