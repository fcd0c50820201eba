"""One file for each schema, numbered in order. A released one never changes."""
