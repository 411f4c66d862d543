"""The commands, as thin clients of the Python API."""
