"""The Redis priority queue.

Each process is the authority on its own requests, and Redis is a view that they can rebuild.
lua/common.lua describes the keys.
"""
