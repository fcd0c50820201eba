"""Running a node: gunicorn, and the Redis and the engine that may be launched beside it."""
