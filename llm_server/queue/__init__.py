"""The Redis priority queue.

Each process is the authority on its own requests, and Redis is a view that they can rebuild.
Each file in lua/lib/ describes the keys that it keeps.
"""
