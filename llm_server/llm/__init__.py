"""Talking to inference engines: LLMBackend, and one module for each kind of engine."""
