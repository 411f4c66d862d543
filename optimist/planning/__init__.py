"""What a run will do before it starts: its schedule, its memory, and the `auto` settings."""
