"""Where data is read from and results are written to: URLs, and the folders that a run, a mirror or a study owns."""
