"""The path of one request, from its job to its row."""
