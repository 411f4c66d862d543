"""litgpt's GPT with our variants, its loss, and loading it."""
