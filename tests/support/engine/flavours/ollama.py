"""Ollama 0.24: its native routes, and the OpenAI ones that it builds on them."""

import base64
import contextlib
import json
from dataclasses import dataclass

from tests.support.engine import retrieval, tokenizer
from tests.support.engine.flavours import compatible
from tests.support.engine.flavours.base import Refusal, as_list, given, is_number
from tests.support.engine.flavours.plain import Plain, ends_with_assistant
from tests.support.engine.generation import Job
from tests.support.engine.wire import to_json

INTEGERS = {"num_ctx", "num_keep", "num_predict", "repeat_last_n", "seed", "top_k"}
FLOATS = {"temperature", "top_p", "min_p", "typical_p"} | {
    f"{kind}_penalty" for kind in ("repeat", "presence", "frequency")
}
KEPT_TOKENS = 4  # of a cut prompt's start
WHEN = "2026-01-01T00:00:00Z"
DETAILS = {"format": "gguf", "family": "llama", "families": ["llama"]}
ERROR_TYPES = {400: "invalid_request_error", 404: "not_found_error"}


@dataclass
class Model:
    name: str
    trained_context: int
    num_ctx: int | None = None  # from its Modelfile; without it, the engine's `context`
    capabilities: tuple = ("completion", "tools", "thinking")  # or ("embedding",)
    remote_host: str | None = None  # of a cloud model


class Ollama(Plain):
    """It has no key of its own: with `api_key`, it stands for one behind a gateway."""

    stream_type = "text/event-stream"
    sends_headers_early = False
    unfinished_event = b'{"model":"'

    @dataclass
    class Quirks:
        models: dict | None = None  # `Model`'s fields by name, in the order listed
        max_loaded: int = 1
        load_delay: float = 0.0

    def __init__(self, engine):
        super().__init__(engine)
        del self.routes["GET", "/health"]
        self.routes |= {
            ("GET", "/"): lambda *_: "Ollama is running",
            ("GET", "/api/version"): lambda *_: {"version": "0.24.0"},
            ("GET", "/api/tags"): self.tags,
            ("GET", "/api/ps"): self.ps,
            ("POST", "/api/show"): self.show,
            ("POST", "/api/chat"): self.native,
            ("POST", "/api/generate"): self.native,
            ("POST", "/api/embed"): self.embed,
        }

    def check_access(self, request):
        super().check_access(request)
        if not self.has_key(request):
            raise self.refusal(401, "unauthorized")

    def no_route(self, request, connection):
        if any(path == request.path for _, path in self.routes):
            raise Refusal(405, "405 method not allowed")
        raise Refusal(404, "404 page not found")

    def error_body(self, status, message):
        return {"error": message}

    def fail_stream(self, connection, status, message):
        if not connection.is_streaming:
            connection.respond(status, self.error_body(status, message))
        elif connection.request.path.startswith("/api/"):
            connection.send_chunk(line(self.error_body(status, message)))
            connection.end_stream()
        else:
            super().fail_stream(connection, status, message)

    def models(self):
        listed = [
            {"id": model.name, "object": "model", "created": 0, "owned_by": "library"}
            for model in self._models()
        ]
        return {"object": "list", "data": listed or None}

    def model_of(self, generation):
        return generation.body["model"]

    def tags(self, request, connection):
        return {
            "models": [
                listing(it.name)
                | {"modified_at": WHEN}
                | ({"remote_model": "big", "remote_host": it.remote_host} if it.remote_host else {})
                for it in self._models()
            ]
        }

    def ps(self, request, connection):
        return {
            "models": [
                listing(name) | {"expires_at": WHEN, "size_vram": 0, "context_length": held.context}
                for name, held in self.engine.memory.loaded.items()
            ]
        }

    def show(self, request, connection):
        model = self._find(self.read(request))
        own_context = f"{'num_ctx':31}{model.num_ctx}\n" if model.num_ctx else ""
        return {
            "parameters": own_context + f'{"stop":31}"<|im_end|>"',
            "template": "{{ .Messages }}" if self.engine.has_chat_template else "{{ .Prompt }}",
            "details": DETAILS,
            "model_info": {
                "general.architecture": "llama",
                "llama.context_length": model.trained_context,
            },
            "capabilities": list(model.capabilities),
            "modified_at": WHEN,
        }

    def native(self, request, connection):
        body = self.read(request)
        chat = request.path == "/api/chat"
        self._check_types(body)
        model = self._find(body)
        has_input = body.get("messages" if chat else "prompt")
        if not has_input and body.get("keep_alive") == 0:
            self.engine.memory.unload(model.name)
            return part(request, {}) | {"done": True, "done_reason": "unload"}
        self._check_abilities(model, body, chat)
        with self._loaded(model, body, connection) as context:
            if not has_input:
                return part(request, {}) | {"done": True, "done_reason": "load"}
            job = self._job(body, chat, context)
            self.engine.generate(request, connection, job, send_lines if job.stream else send_whole)
        return None

    def embed(self, request, connection):
        body = self.read(request)
        model, texts = self._find(body), as_list(body["input"])
        if not all(isinstance(text, str) for text in texts):
            raise self.refusal(400, "invalid input type")
        if "embedding" not in model.capabilities:
            raise self.refusal(501, "this model does not support embeddings")
        with self._loaded(model, body, connection) as context:
            kept = [retrieval.cut(text, context) for text in texts]
            if kept != texts and not body.get("truncate", True):
                raise self.refusal(400, "the input length exceeds the context length")
            size = body.get("dimensions", retrieval.DIMENSIONS)
            vectors = [retrieval.vector(text, model.name, size) for text in kept]
            reply = {"model": body["model"], "embeddings": vectors}
            retrieval.answer(
                self.engine, request, connection, kept, lambda n: reply | {"prompt_eval_count": n}
            )

    def complete(self, request, connection):
        """The prompt of /v1/completions goes through the chat template too."""
        try:
            body, chat = self.read(request), compatible.is_chat(request)
            model = self._find(body)
            self._check_abilities(model, body, chat)
            options = {"num_predict": body.get("max_tokens"), "stop": as_list(body.get("stop"))}
            native = {name: body[name] for name in ("prompt", "messages") if name in body}
            native |= {"options": options, "stream": bool(body.get("stream"))}
            with self._loaded(model, native, connection) as context:
                job = self._job(native, chat, context)
                send = self._stream if job.stream else self._block
                self.engine.generate(request, connection, job, send)
        except Refusal as refusal:
            kind = ERROR_TYPES.get(refusal.status, "api_error")
            error = {"message": refusal.body["error"], "type": kind, "param": None, "code": None}
            raise Refusal(refusal.status, {"error": error}) from None

    def opening(self, index):
        return ()

    def delta(self, step):
        return {"role": "assistant", "content": ""} | super().delta(step)

    def event(self, generation, step):
        event = super().event(generation, step)
        if not compatible.is_chat(generation.request) and compatible.stream_option(
            generation, "include_usage"
        ):
            event["usage"] = dict.fromkeys(generation.usage(), 0)
        return event

    def _models(self):
        described = self.engine.quirks.models
        defaults = {"trained_context": self.engine.context * 4}
        if self.engine.kind != "chat":
            defaults["capabilities"] = ("embedding",)
        return [
            Model(tagged(name), **defaults | fields)
            for name, fields in (
                {self.engine.model: {}} if described is None else described
            ).items()
        ]

    def _find(self, body):
        if not (name := body.get("model")):
            raise self.refusal(400, "model is required")
        for model in self._models():
            if model.name.lower() == tagged(name).lower():
                return model
        raise self.refusal(404, f"model '{name}' not found")

    @contextlib.contextmanager
    def _loaded(self, model, body, connection):
        options = given(body.get("options", {}))
        for name, value in options.items():
            if name in INTEGERS | FLOATS and not is_number(value):
                kind = "integer" if name in INTEGERS else "float32"
                raise self.refusal(500, f'option "{name}" must be of type {kind}')
        if not isinstance(options.get("stop", []), list):
            raise self.refusal(500, 'option "stop" must be of type array')
        wanted = options.get("num_ctx") or model.num_ctx or self.engine.context
        context = min(wanted, model.trained_context)
        loading = {"room": self.engine.quirks.max_loaded, "delay": self.engine.quirks.load_delay}
        with self.engine.memory.use(model.name, context, connection, **loading):
            yield context

    def _check_types(self, body):
        for message in body.get("messages", []):
            if isinstance(message.get("content"), list):
                problem = "Go struct field ChatRequest.messages.content of type string"
                raise self.refusal(400, f"json: cannot unmarshal array into {problem}")
            for call in message.get("tool_calls") or []:
                if isinstance(call["function"].get("arguments"), str):
                    problem = "Value looks like object, but can't find closing '}' symbol"
                    raise self.refusal(400, problem)
            for image in message.get("images") or []:
                try:
                    base64.b64decode(image, validate=True)
                except ValueError:
                    raise self.refusal(400, "illegal base64 data at input byte 4") from None
        if not 0 <= body.get("top_logprobs", 0) <= 20:
            raise self.refusal(400, "top_logprobs must be between 0 and 20")
        if body.get("raw") and any(map(body.get, ("system", "template", "context"))):
            raise self.refusal(400, "raw mode does not support template, system, or context")

    def _check_abilities(self, model, body, chat):
        lacks = f'"{body["model"]}" does not support'
        if "completion" not in model.capabilities:
            raise self.refusal(400, f"{lacks} {'chat' if chat else 'generate'}")
        if body.get("think") and "thinking" not in model.capabilities:
            raise self.refusal(400, f"{lacks} thinking")
        if body.get("tools") and "tools" not in model.capabilities:
            full_name = f"registry.ollama.ai/library/{model.name}"
            raise self.refusal(400, f"{full_name} does not support tools")

    def _job(self, body, chat, context):
        self._check_format(body.get("format"))
        truncates = body.get("truncate", True)
        if chat:
            prompt = fitted_chat(body.get("messages", []), context if truncates else None)
        elif body.get("raw"):
            prompt = body["prompt"]
        else:
            prompt = tokenizer.apply_template([{"role": "user", "content": body.get("prompt")}])
        tokens = tokenizer.split(prompt)
        if len(tokens) > context:
            if not truncates:
                raise self.refusal(400, "the input length exceeds the context length")
            tokens = tokens[:KEPT_TOKENS] + tokens[KEPT_TOKENS - context :]
        options = given(body.get("options", {}))
        asked = options.get("num_predict", 0)
        limit = min(asked, context * 10) if asked > 0 else context * 10
        if not body.get("shift", True):
            limit = min(limit, context - len(tokens) + 1)
        stream, stops = body.get("stream", True), options.get("stop", [])
        return Job(["".join(tokens)], len(tokens), limit, stream, stops)

    def _check_format(self, shape):
        if isinstance(shape, dict):
            if shape.get("type", "object") not in compatible.JSON_TYPES:
                raise self.refusal(500, "invalid JSON schema in format")
        elif shape and shape != "json":
            quoted = json.dumps(json.dumps(shape))
            expected = 'expected "json" or a valid JSON Schema object'
            raise self.refusal(500, f"invalid format: {quoted}; {expected}")


def tagged(name):
    return name if ":" in name else f"{name}:latest"


def listing(name):
    return {"name": name, "model": name, "size": 1, "digest": "0" * 64, "details": DETAILS}


def fitted_chat(messages, context):
    """Drops the oldest messages until it fits, but never the last or a system message."""
    prompt = ""
    for start in range(len(messages)):
        kept = [old for old in messages[:start] if old.get("role") == "system"] + messages[start:]
        prompt = tokenizer.apply_template(kept, ends_with_assistant(kept))
        if context is None or tokenizer.count(prompt) <= context:
            break
    return prompt


def line(event):
    return to_json(event) + b"\n"


def part(request, delta):
    """A reply's object for a delta or a message in OpenAI's shape, whose calls are whole."""
    event = {"model": request.body["model"], "created_at": WHEN}
    text = delta.get("content") or ""
    thought = delta.get("reasoning") or delta.get("reasoning_content")
    extras = {"thinking": thought} if thought else {}
    if request.path == "/api/generate":
        return event | {"response": text} | extras | {"done": False}
    if calls := delta.get("tool_calls"):
        extras["tool_calls"] = [native_call(index, call) for index, call in enumerate(calls)]
    return event | {"message": {"role": "assistant", "content": text} | extras, "done": False}


def native_call(index, call):
    name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
    function = {"index": index, "name": name, "arguments": json.loads(arguments)}
    return {"id": call["id"] or f"call_{index}", "function": function}


def logprobs(generation, steps):
    count = generation.body.get("top_logprobs") or 0

    def entry(token, logprob=-0.5):
        return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

    def top(token):
        others = [entry(*pair) for pair in compatible.alternatives(token, count).items()]
        return {"top_logprobs": others} if others else {}

    entries = [entry(step.text) | top(step.text) for step in steps if step.text]
    return {"logprobs": entries} if entries and generation.body.get("logprobs") else {}


def ending(generation, step):
    usage = generation.usage()
    end = {
        "done": True,
        "done_reason": "length" if step.finish_reason == "length" else "stop",
        "prompt_eval_count": usage["prompt_tokens"],
        "eval_count": usage["completion_tokens"],
    }
    is_templated = generation.request.path == "/api/generate" and not generation.body.get("raw")
    return end | ({"context": []} if is_templated else {})


def send_lines(generation):
    """A tool call is held back until it is whole."""
    request, connection = generation.request, generation.connection
    connection.stream_type = "application/x-ndjson"
    steps = []
    for step in generation.steps():
        steps.append(step)
        delta = compatible.delta_of(step) | {"tool_calls": None}
        if any(delta.get(name) for name in ("content", "reasoning", "reasoning_content")):
            connection.send_chunk(line(part(request, delta) | logprobs(generation, [step])))
    if calls := compatible.message_of(steps).get("tool_calls"):
        connection.send_chunk(line(part(request, {"tool_calls": calls})))
    connection.send_chunk(line(part(request, {}) | ending(generation, steps[-1])))
    connection.end_stream()


def send_whole(generation):
    steps = list(generation.steps())
    reply = part(generation.request, compatible.message_of(steps)) | logprobs(generation, steps)
    generation.connection.respond(200, reply | ending(generation, steps[-1]))
