"""Holds only what a launched engine's Python is to find on its path."""
