"""The Redis priority queue.

Each process is the authority on its own requests, and Redis is a view that they can rebuild.
Each file in lua/lib/ describes the keys that it keeps.
"""

# Raise it with any change that the last release's scripts or messages could not live beside.
REDIS_LAYOUT = "4"
