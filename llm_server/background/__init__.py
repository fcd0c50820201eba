"""What a process does in the background, beside its requests."""
