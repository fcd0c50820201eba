"""Bytes to and from an engine: connecting, HTTP and framing."""
