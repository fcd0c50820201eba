"""Share a cluster of GPUs with a community."""
