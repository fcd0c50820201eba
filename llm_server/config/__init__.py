"""The YAML config: its schema, reading it, and following its edits."""
