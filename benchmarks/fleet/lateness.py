"""How late an event loop wakes. On a busy machine, each modelled step is that much longer."""

import asyncio
import time
from collections.abc import Callable

_PERIOD = 0.05


async def watch_lateness(note: Callable[[float, float], object]) -> None:
    """Notes when it woke and how many seconds late, until cancelled."""
    while True:
        due = time.monotonic() + _PERIOD
        await asyncio.sleep(_PERIOD)
        now = time.monotonic()
        note(now, max(0, now - due))
