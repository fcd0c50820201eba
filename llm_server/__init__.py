"""Share a cluster of GPUs with a community."""

from llm_server import compat

compat.install()
