"""The `Trainer`, and what it is built from."""
