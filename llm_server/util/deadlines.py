"""Waits that end quietly when their time is up."""

import math
import time
from collections.abc import Callable
from typing import Any

import gevent

_LIBEV_READ = 1


def give_up_after(seconds: float) -> gevent.Timeout:
    """A block that runs longer than this is left, and the code after it runs."""
    return gevent.Timeout(seconds, False)  # type: ignore[arg-type]


def wait_until(condition: Callable[[], bool], seconds: float = math.inf) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        gevent.sleep(0.02)


def yield_to_loop() -> None:
    """Lets other greenlets run. `sleep(0)` would run callbacks but poll no socket."""
    gevent.sleep(1e-6)


def readable(descriptor: int) -> Any:
    """Returns a watcher that fires when there is something to read."""
    return gevent.get_hub().loop.io(descriptor, _LIBEV_READ)
