"""Run the stand-in by itself: python -m tests.support.engine '{"port": 8000, "delay": 0.05}'

The JSON holds `Engine`'s arguments, and optionally `hold_after`.
"""

import json
import sys
import threading

from tests.support.engine.engine import Engine


class ObservableEngine(Engine):
    """Adds routes through which another process can watch it and open its gate."""

    def __init__(self, hold_after=None, **options):
        super().__init__(**options)
        self._gate = None if hold_after is None else self.hold(hold_after)
        self._dialect.routes["GET", "/stand-in/state"] = self._state
        self._dialect.routes["POST", "/stand-in/release"] = self._release

    def _state(self, request, connection):
        return {
            "running": len(self.running),
            "held": self._gate.held if self._gate else 0,
            "peak": self.peak,
            "generations": len(self.generations),
            "cancelled": len(self.cancelled),
        }

    def _release(self, request, connection):
        self._gate.release()
        return {}


if __name__ == "__main__":
    with ObservableEngine(**json.loads(sys.argv[1] if sys.argv[1:] else "{}")) as engine:
        print(f"Serving {engine.flavour} at {engine.url}", flush=True)
        threading.Event().wait()
