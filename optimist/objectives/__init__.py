"""What a run minimizes. Each file has one `Objective`."""
