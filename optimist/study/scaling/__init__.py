"""`optimist scaling`: a ladder of sizes and lengths, and the law that it gives."""
