"""Stand-ins for unequal machines, and the admin's view of a server that has several."""

import threading

from tests.support.clients import begin
from tests.support.engine import Engine
from tests.support.engine.script import WATCH_SECONDS
from tests.support.waiting import wait_until


class Machine(Engine):
    """Runs at most `runs` generations at once. The rest wait inside it, as they do in vLLM."""

    def __init__(self, flavour="vllm", *, runs=1000, **options):
        super().__init__(flavour, **options)
        self.cache_counts = (0, 0)  # prompt tokens that it has read, and found cached
        self._runs = runs
        self._inside = []
        self._inside_lock = threading.Lock()
        if flavour == "vllm":
            self.route("GET", "/metrics", self._metrics)

    @property
    def waiting(self):
        return max(len(self._inside) - self._runs, 0)

    def route(self, method, path, answer):
        """`answer` takes the request and its connection, as in a flavour. Returns the old one."""
        routes = self._dialect.routes
        usual, routes[method, path] = routes.get((method, path)), answer
        return usual

    def calls_to(self, path):
        return [request for request in self.requests if request.path == path]

    def generate(self, request, connection, job, send):
        def in_turn(generation):
            with self._inside_lock:
                self._inside = [*self._inside, generation]
            try:
                while generation not in self._inside[: self._runs]:
                    generation.pause(WATCH_SECONDS)
                send(generation)
            finally:
                with self._inside_lock:
                    self._inside = [it for it in self._inside if it is not generation]

        super().generate(request, connection, job, in_turn)

    def _metrics(self, request, connection):
        inside, (read, cached) = len(self._inside), self.cache_counts
        figures = {
            "num_requests_running": min(inside, self._runs),
            "num_requests_waiting": max(inside - self._runs, 0),
            "prefix_cache_queries_total": read,
            "prefix_cache_hits_total": cached,
        }
        return "".join(f'vllm:{name}{{engine="0"}} {value}.0\n' for name, value in figures.items())


class Admin:
    def __init__(self, server, **key_options):
        self.server = server
        self.key = server.add_key(admin=True, **key_options)

    def call(self, method, path, body=None):
        response = self.server.request(method, f"/admin/api{path}", json=body, key=self.key)
        assert response.ok, response.text
        return response.json()

    def backend(self, name):
        """Its figures; none while the worker that answers does not know the name."""
        listed = self.call("GET", "/backends")["backends"]
        return next((backend for backend in listed if backend["name"] == name), {})

    def wait_for(self, name, timeout=15.0, **figures):
        wait_until(
            lambda: figures.items() <= self.backend(name).items(),
            timeout,
            lambda: f"{figures}, not {self.backend(name)}",
            0.05,
        )


def address(number):
    """A member's own, so that no limit, share or home ties its request to another."""
    return f"10.1.{number // 256}.{number % 256}"


def crowd(server, count, api="kobold", *, start=0, **options):
    """Begin one request for each of `count` members."""
    numbers = range(start, start + count)
    return [begin(server, api, f"Member {it}:", ip=address(it), **options) for it in numbers]


def texts(calls):
    return {call.finish().shown for call in calls}


def wait_a_keep_alive(call):
    """A clock for showing that something does not happen: a second on the websocket, else two."""
    assert call.read_comment() is not None, call.result
