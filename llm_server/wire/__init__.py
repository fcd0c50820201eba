"""Bytes to and from an engine: dialling, HTTP and framing."""
