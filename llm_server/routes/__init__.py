"""The Flask blueprints, and the handlers that turn each dialect into a Generation and back."""
