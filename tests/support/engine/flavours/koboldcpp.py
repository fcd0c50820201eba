"""KoboldCpp's OpenAI routes and its own, from its source: it has not been run."""

from dataclasses import dataclass

from tests.support.engine import tokenizer
from tests.support.engine.flavours import compatible
from tests.support.engine.flavours.base import Refusal
from tests.support.engine.flavours.compatible import is_chat
from tests.support.engine.flavours.plain import Plain, asked_tokens, ends_with_assistant

ERROR_TYPES = {401: "unauthorized", 503: "service_unavailable"}
DEFAULT_TOKENS = 512  # a flag of the real one


class KoboldCpp(Plain):
    stream_type = "text/event-stream"

    @dataclass
    class Quirks:
        is_old: bool = False  # then it reports no usage in streams, and counts no chats

    def __init__(self, engine):
        super().__init__(engine)
        del self.routes["GET", "/health"]
        ollama_list = {"models": [{"name": "koboldcpp", "details": {"family": "koboldcpp"}}]}
        self.routes |= {
            ("GET", "/api/extra/version"): self.version,
            ("GET", "/api/extra/true_max_context_length"): lambda *_: {"value": engine.context},
            ("GET", "/api/extra/perf"): lambda *_: {"queue": 0, "idle": int(not engine.running)},
            ("GET", "/api/v1/model"): lambda *_: {"result": self.reported_model()},
            ("GET", "/.well-known/serviceinfo"): lambda *_: {"software": {"name": "KoboldCpp"}},
            ("POST", "/api/extra/tokencount"): self.count,
            ("POST", "/api/extra/detokenize"): self.detokenize,
            # With these it passes for llama.cpp and for Ollama.
            ("GET", "/props"): self.props,
            ("GET", "/api/version"): lambda *_: {"version": "0.7.0"},
            ("GET", "/api/tags"): lambda *_: ollama_list,
            ("GET", "/api/ps"): lambda *_: ollama_list,
        }

    def check_access(self, request):
        super().check_access(request)
        if request.method == "POST" and not self.has_key(request):
            raise self.refusal(401, "Authentication key is missing or invalid.")

    def handle(self, request, connection):
        connection.is_http_10 = True
        super().handle(request, connection)

    def no_route(self, request, connection):
        raise Refusal(404, "Error: this endpoint does not exist.")

    def error_body(self, status, message):
        return {"detail": {"msg": message, "type": ERROR_TYPES.get(status, "bad_input")}}

    def fail_stream(self, connection, status, message):
        """Only the finish reason tells, and the cause is not given."""
        content = {"delta": {}} if is_chat(connection.request) else {"text": ""}
        event = {"choices": [{"index": 0, "finish_reason": "error"} | content]}
        connection.send_chunk(compatible.sse(event))
        connection.send_chunk(compatible.DONE)
        connection.end_stream()

    def reported_model(self):
        return f"koboldcpp/{self.engine.model}"

    def models(self):
        model = {"id": self.reported_model(), "object": "model", "created": 0}
        model |= {"owned_by": "koboldcpp", "permission": [], "root": "koboldcpp"}
        return {"object": "list", "data": [model]}

    def version(self, request, connection):
        return {"result": "KoboldCpp", "version": "1.100", "protected": bool(self.engine.api_key)}

    def props(self, request, connection):
        return {
            "chat_template": "{{ messages }}" if self.engine.has_chat_template else "",
            "total_slots": 1,
            "model_path": self.reported_model(),
            "n_ctx": self.engine.context,
            "default_generation_settings": {"n_ctx": self.engine.context},
        }

    def count(self, request, connection):
        body = self.read(request)
        text = body.get("prompt", "")
        if not text and body.get("messages") and not self.engine.quirks.is_old:
            text = self._templated(body)
        ids = tokenizer.encode(text)
        return {"value": len(ids), "ids": ids}

    def detokenize(self, request, connection):
        return {"result": tokenizer.decode(self.read(request).get("ids", [])), "success": True}

    def parse(self, request):
        """Nothing is too long: the reply's room is kept, and the prompt loses its start."""
        body = self.read(request)
        prompt = self._templated(body) if is_chat(request) else body.get("prompt", "")
        context = self.engine.context
        asked = max(asked_tokens(body) or 0, 0) or DEFAULT_TOKENS
        limit = min(asked, context - max(context // 5, 16))
        return self.job(body, "".join(tokenizer.split(prompt)[limit - context :]), limit)

    def opening(self, index):
        return ()

    def delta(self, step):
        return {"role": "assistant", "content": ""} | super().delta(step)

    def events(self, generation):
        for event in super().events(generation):
            if event["choices"] or not self.engine.quirks.is_old:
                yield event

    def _templated(self, body):
        """It has a format of its own for a model with no template."""
        messages = body.get("messages", [])
        continuing = ends_with_assistant(messages) and body.get("continue_assistant_turn", True)
        return tokenizer.apply_template(messages, continuing)
