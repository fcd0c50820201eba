"""Each folder here pins one release, and never changes. `scripts/pin_release.py` adds one."""

from pathlib import Path

import pytest

# The pinned configs name these, so that none is read with a variable unset.
VARIABLES = {"PINNED_KEY": "not-a-real-key-from-a-variable"}


def releases(holding):
    """The folders that have this file, as test parameters."""
    found = sorted(Path(__file__).parent.glob(f"*/{holding}"))
    assert found, f"No release has {holding}."  # pytest would only skip the tests
    return [pytest.param(path.parent, id=path.parent.name) for path in found]
