"""What clients may take of a process: its memory and its connections."""
