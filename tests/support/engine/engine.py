"""The stand-in engine, as a test sees it."""

import threading

from tests.support.engine.faults import Fault
from tests.support.engine.flavours import FLAVOURS
from tests.support.engine.generation import FaultIsDue, Generation
from tests.support.engine.memory import Memory
from tests.support.engine.script import Gate, Pace, Reply, Rules
from tests.support.engine.wire import Listener
from tests.support.ports import HOST, free_port
from tests.support.waiting import wait_until

TOKENIZER_PATHS = {
    "/tokenize",
    "/detokenize",
    "/apply-template",
    "/api/v1/token-count",
    "/api/extra/tokencount",
    "/api/extra/detokenize",
    "/v1/tokenize",
    "/v1/detokenize",
    "/v1/token/encode",
    "/v1/token/decode",
}


class Engine:
    """The public attributes may be changed while it runs.

    `reply`, `pace`, `hold` and `fail` combine freely. Each holds for all requests, for the next
    `times`, or for those whose prompt contains `when`.

    `quirks` holds the fields of the flavour's own `Quirks`.
    """

    def __init__(
        self,
        flavour="vllm",
        *,
        model="test-model",
        kind="chat",
        context=8192,
        slots=4,
        api_key=None,
        length=None,
        delay=0.0,
        first_delay=0.0,
        healthy=True,
        has_chat_template=True,
        system_must_be_first=False,
        resets_reused_connections=False,
        separate_stream_port=False,
        port=None,
        quirks=None,
    ):
        self.flavour = flavour
        self.model = model
        self.kind = kind  # or embedding or rerank, for vllm, llamacpp and ollama
        self.context = context
        self.slots = slots  # only reported: an overrun must show in `peak`
        self.api_key = api_key
        self.healthy = healthy
        self.has_chat_template = has_chat_template
        self.system_must_be_first = system_must_be_first
        self.resets_reused_connections = resets_reused_connections
        self.port = port or free_port()
        self.stream_port = free_port() if separate_stream_port else self.port
        self.url = f"http://{HOST}:{self.port}"
        self.stream_url = f"ws://{HOST}:{self.stream_port}/api/v1/stream"

        self.requests = []
        self.generations = []
        self.peak = 0
        self.resets = 0

        dialect = FLAVOURS[flavour]
        self.quirks = dialect.Quirks(**(quirks or {}))
        self.memory = Memory()
        self._dialect = dialect(self)
        self._replies = Rules(Reply(length=length))
        self._paces = Rules(Pace(delay, first_delay))
        self._gates = Rules()
        self._faults = Rules()
        self._active = set()
        self._lock = threading.Lock()
        self._listeners = []

    def start(self):
        ports = {self.port, self.stream_port}
        self._listeners = [Listener(port, self.handle) for port in ports]
        return self

    def stop(self):
        """Cut every connection and refuse new ones, until `start`."""
        while self._listeners:
            self._listeners.pop().stop()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    def entry(self, **keys):
        """This engine as an entry of the config's `cluster`."""
        known = {"backend_url": self.url, "mode": self.flavour, "api_key": self.api_key}
        known |= self._dialect.entry()
        return {key: value for key, value in (known | keys).items() if value is not None}

    def reply(self, *pieces, length=None, finish_reason=None, usage=None, times=None, when=None):
        """Make these pieces, a token each; with none, the default reply up to `length`."""
        self._replies.add(Reply(list(pieces) or None, length, finish_reason, usage), times, when)

    def reply_with(self, script):
        """`script(body)` gives the pieces of each reply."""
        self._replies.add(Reply(script=script), None, None)

    def pace(self, delay=0.0, first_delay=0.0, *, times=None, when=None):
        self._paces.add(Pace(delay, first_delay), times, when)

    def hold(self, after=0, *, times=None, when=None):
        gate = Gate(after)
        self._gates.add(gate, times, when)
        return gate

    def fail(self, fault, *, times=None, when=None):
        assert isinstance(fault, Fault), "Pass an instance, such as faults.Die(after=3)."
        self._faults.add(fault, times, when)

    def share_faults(self, other):
        """From now on one script fails both, so `times=1` strikes whichever is asked first."""
        other._faults = self._faults

    def recover(self):
        self._faults.clear()
        self.healthy = True

    def reset(self):
        """Drop every script and record, for the next test on a shared engine."""
        for rules in (self._replies, self._paces, self._gates, self._faults):
            rules.clear()
        self.requests, self.generations, self.peak = [], [], 0
        self.memory.loads.clear()

    @property
    def routes(self):
        """Its handlers by (method, path), for a test to remove or replace."""
        return self._dialect.routes

    @property
    def loads(self):
        """The names of the models that it has loaded, in order."""
        return list(self.memory.loads)

    @property
    def loaded(self):
        return list(self.memory.loaded)

    @property
    def running(self):
        with self._lock:
            return [generation for generation in self._active if generation.outcome is None]

    @property
    def last(self):
        return self.generations[-1]

    @property
    def prompts(self):
        return [generation.prompt for generation in self.generations]

    @property
    def batches(self):
        """The texts of each embedding request, or each rerank's documents after its query."""
        return [generation.job.prompts for generation in self.generations]

    @property
    def cancelled(self):
        return [generation for generation in self.generations if generation.outcome == "cancelled"]

    @property
    def tokenizer_calls(self):
        return [request for request in self.requests if request.route in TOKENIZER_PATHS]

    def wait_running(self, count, timeout=10.0):
        """Wait until exactly `count` generations run."""
        wait_until(
            lambda: len(self.running) == count,
            timeout,
            lambda: f"{count} running generations, not {self.running}",
        )

    def handle(self, connection):
        if self.resets_reused_connections and connection.request:
            self.resets += 1
            connection.reset()
        request = connection.read_request()
        self.requests.append(request)
        self._dialect.handle(request, connection)

    def generate(self, request, connection, job, send):
        """For flavours: run a job by the script, with `send(generation)` writing the answer."""
        script = (self._replies, self._paces, self._gates, self._faults)
        chosen = [rules.take("\n".join(job.prompts)) for rules in script]
        generation = Generation(request, connection, job, *chosen)
        self._admit(generation)
        try:
            try:
                if generation.fault and generation.fault.after is None:
                    raise FaultIsDue
                send(generation)
            except FaultIsDue:
                if not generation.fault.lasts:
                    generation.end("failed")
                generation.fault.strike(generation, self._dialect)
        except OSError:
            generation.end("cancelled")
            raise
        finally:
            generation.end("failed")
            with self._lock:
                self._active.discard(generation)

    def _admit(self, generation):
        with self._lock:
            self.generations.append(generation)
            self._active.add(generation)
            if len(self._active) > self.peak:
                # One whose caller has just left may not have noticed yet.
                overlapping = sum(
                    other.outcome is None and not other.connection.caller_left()
                    for other in self._active
                )
                self.peak = max(self.peak, overlapping)
