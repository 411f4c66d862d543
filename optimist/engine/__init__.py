"""The one training loop and what it is made of. It knows no particular model, optimizer or data format."""
