"""Which releases can share a Redis."""

# Raise it with any change that the last release's scripts or messages could not live beside.
REDIS_LAYOUT = "3"
