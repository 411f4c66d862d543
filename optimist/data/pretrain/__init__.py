"""From text or token files to windows of tokens."""
