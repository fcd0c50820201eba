"""Keeps programs that were written against a release working. `table.py` says what has moved.

The core never imports this package, and knows none of the old names.
"""

import sys

from llm_server.compat.finder import Finder


def install() -> None:
    sys.meta_path.insert(0, Finder())
