"""The stand-in engine in a process of its own, to be killed or stalled."""

import json
import signal
import sys

import requests

from tests.support.engine.flavours.hosted import Hosted
from tests.support.ports import HOST, free_port, is_listening
from tests.support.processes import ProcessTree
from tests.support.waiting import wait_until


class EngineProcess:
    """Takes `Engine`'s arguments, and `hold_after` for a gate. `start` works again after `kill`."""

    def __init__(self, folder, flavour="vllm", **options):
        self.flavour = flavour
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        self._options = {"flavour": flavour, "port": self.port, **options}
        self._log_path = folder / f"engine-{self.port}.log"
        self._tree = None

    def start(self, **changed_options):
        self._options |= changed_options
        command = [sys.executable, "-m", "tests.support.engine", json.dumps(self._options)]
        self._tree = ProcessTree(command, self._log_path)
        self._tree.wait_ready(lambda: is_listening(self.port), timeout=20)
        return self

    def kill(self):
        if self._tree:
            self._tree.kill()

    def pause(self):
        self._tree.send(signal.SIGSTOP)

    def resume(self):
        self._tree.send(signal.SIGCONT)

    def entry(self, **keys):
        """This engine as an entry of the config's `cluster`."""
        api_key = self._options.get("api_key")
        known = {"backend_url": self.url, "mode": self.flavour, "api_key": api_key}
        if self.flavour == "hosted":
            known |= Hosted.Quirks(**self._options.get("quirks", {})).entry(self.url)
        return {key: value for key, value in (known | keys).items() if value is not None}

    def state(self):
        """The counts `running`, `held`, `peak`, `generations` and `cancelled`."""
        return self._ask("GET", "state")

    def wait_held(self, count=1, timeout=10.0):
        wait_until(lambda: self.state()["held"] >= count, timeout, f"{count} held generations")

    def release(self):
        self._ask("POST", "release")

    def _ask(self, method, route):
        headers = {"Authorization": f"Bearer {self._options.get('api_key')}"}
        url = f"{self.url}/stand-in/{route}"
        return requests.request(method, url, headers=headers, timeout=5).json()
