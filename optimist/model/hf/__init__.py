"""The transformers backend. Importing transformers takes seconds, so other packages import these modules on use."""
