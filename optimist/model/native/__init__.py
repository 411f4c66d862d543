"""litgpt's GPT with our additions, and its conversion from and to Hugging Face."""
