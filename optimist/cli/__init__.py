"""The command line: reading arguments, and the small commands."""
