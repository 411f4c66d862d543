"""`export --format gguf`: one file that llama.cpp runs."""
