"""llama-server in router mode: it starts a server for each model, and passes requests on."""

import threading
from dataclasses import replace

from tests.support.engine.faults import Fault
from tests.support.engine.flavours.base import Flavour

LOST_CHILD = "proxy error: Failed to read connection"


class Evicted(Fault):
    """The words come bare, in a 200 stream that then ends properly."""

    def strike(self, generation, flavour):
        if generation.job.stream:
            generation.connection.send_chunk(LOST_CHILD.encode())
            generation.connection.end_stream()
        else:
            generation.connection.respond(500, LOST_CHILD)


class ModelView:
    """The engine as the server of one model sees it."""

    def __init__(self, engine, model, resident):
        self._engine = engine
        self.model = model
        self.resident = resident

    def __getattr__(self, name):
        return getattr(self._engine, name)

    @property
    def context(self):
        return self._engine.quirks.models[self.model]

    @property
    def quirks(self):
        return replace(self._engine.quirks, models=None)

    @property
    def running(self):
        return [run for run in self._engine.running if run.body.get("model") == self.model]

    def generate(self, request, connection, job, send):
        def check(generation):
            return Evicted() if self.resident.evicted else job.check(generation)

        self._engine.generate(request, connection, replace(job, check=check), send)


class Router(Flavour):
    def __init__(self, front):
        super().__init__(front.engine)
        self.check_access, self.error_body = front.check_access, front.error_body
        self._front = front
        self._children = {}
        self._lock = threading.Lock()
        self.routes = {
            ("GET", "/health"): lambda *_: {"status": "ok"},
            ("GET", "/v1/health"): lambda *_: {"status": "ok"},
            ("GET", "/v1/models"): self.models,
            ("GET", "/models"): self.models,
            ("GET", "/props"): self.props,
        }

    def path_of(self, request):
        return request.route

    def props(self, request, connection):
        if "model" in request.query:
            return self._pass_on(request, connection)
        return {
            "role": "router",
            "max_instances": self.engine.quirks.models_max,
            "models_autoload": True,
            "model_alias": "llama-server",
            "model_path": "none",
            "default_generation_settings": {"params": None, "n_ctx": 0},
            "build_info": "b1-3c585b3",
        }

    def models(self, request, connection):
        return {
            "data": [self._listed(name) for name in self.engine.quirks.models],
            "object": "list",
        }

    def no_route(self, request, connection):
        if (request.method, request.route) in self._front.routes:
            return self._pass_on(request, connection)
        return self._front.no_route(request, connection)

    def _listed(self, name):
        context = self.engine.quirks.models[name]
        resident = self.engine.memory.residents.get(name)
        state = "unloaded" if not resident else "loaded" if resident.is_ready else "loading"
        flags = ["llama-server", "--alias", name, "--ctx-size", str(context)]
        flags += (self.engine.quirks.flags or {}).get(name, [])
        model = {
            "id": name,
            "aliases": [],
            "object": "model",
            "owned_by": "llamacpp",
            "created": 0,
            "status": {"value": state, "args": flags},
            "architecture": {"input_modalities": ["text"], "output_modalities": ["text"]},
        }
        meta = {"n_ctx": context, "n_ctx_train": context * 4}
        return model | ({"meta": meta} if state == "loaded" else {})

    def _pass_on(self, request, connection):
        quirks, memory = self.engine.quirks, self.engine.memory
        name = (request.query if request.method == "GET" else request.body or {}).get("model")
        if not name:
            raise self.refusal(400, "model name is missing from the request")
        if name not in quirks.models:
            raise self.refusal(400, f"model '{name}' not found")
        if request.query.get("autoload") == "false" and name not in memory.loaded:
            raise self.refusal(400, "model is not loaded")
        loading = {"room": quirks.models_max, "delay": quirks.load_delay, "evicts_busy": True}
        with memory.use(name, quirks.models[name], connection, **loading) as resident:
            if resident.evicted:
                raise self.refusal(500, f"model name={name} failed to load")
            self._child(name, resident).handle(request, connection)

    def _child(self, name, resident):
        """A server lasts as long as its model stays loaded."""
        with self._lock:
            child = self._children.get(name)
            if not child or child.engine.resident is not resident:
                view = ModelView(self.engine, name, resident)
                child = self._children[name] = type(self._front)(view)
            return child
