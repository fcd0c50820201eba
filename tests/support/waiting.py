"""Waiting on conditions, and doing things meanwhile."""

import inspect
import threading
import time
from concurrent.futures import Future


def wait_until(condition, timeout=10.0, what=None, interval=0.02):
    """Return the first true value of `condition()`. `what` may be a function, run on failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            wanted = what() if callable(what) else what or _source_of(condition)
            raise AssertionError(f"Waited {timeout} s in vain for: {wanted}")
        time.sleep(interval)
    return value


def background(function, *args, **kwargs):
    """Run a call in a thread and return its future. A hung call cannot keep pytest alive."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:  # pytest's outcomes are not Exceptions
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_parallel(function, items, timeout=60.0):
    """Call `function` on every item at the same moment; return the results in order."""
    items = list(items)
    start = threading.Barrier(len(items) or 1)

    def run(item):
        start.wait()
        return function(item)

    futures = [background(run, item) for item in items]
    return [future.result(timeout) for future in futures]


def _source_of(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
