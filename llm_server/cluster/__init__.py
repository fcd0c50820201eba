"""The backends as this process sees them: their health, their models, and placement."""
