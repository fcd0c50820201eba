"""TabbyAPI of August 2026, from its source: it has not been run."""

from dataclasses import dataclass, field

from tests.support.engine import tokenizer
from tests.support.engine.flavours.base import Refusal
from tests.support.engine.flavours.compatible import is_chat, sse, stream_option
from tests.support.engine.flavours.plain import Plain, asked_tokens

RANGES = {
    "temperature": (lambda value: 0 <= value <= 10, "in [0, 10]"),
    "top_p": (lambda value: 0 <= value <= 1, "in [0, 1]"),
    "top_k": (lambda value: value >= -1, "at least -1"),
    "typical": (lambda value: 0 < value <= 1, "in (0, 1]"),
    "typical_p": (lambda value: 0 < value <= 1, "in (0, 1]"),
    "xtc_probability": (lambda value: 0 <= value <= 1, "in [0, 1]"),
    "xtc_threshold": (lambda value: 0 <= value <= 1, "in [0, 1]"),
    "repetition_penalty": (lambda value: value > 0, "above 0"),
    "presence_penalty": (lambda value: value >= 0, "at least 0"),
    "frequency_penalty": (lambda value: value >= 0, "at least 0"),
}
OPEN_PATHS = {"/health", "/.well-known/serviceinfo"}


class TabbyApi(Plain):
    @dataclass
    class Quirks:
        folders: list = field(default_factory=list)  # other models, listed first, never served
        is_loaded: bool = True

    def __init__(self, engine):
        super().__init__(engine)
        self.routes |= {
            ("GET", "/health"): lambda *_: {"status": "healthy", "issues": []},
            ("GET", "/.well-known/serviceinfo"): lambda *_: {"software": {"name": "TabbyAPI"}},
            ("GET", "/v1/model"): self.current_model,
            ("GET", "/props"): self.props,
            ("POST", "/v1/token/encode"): self.encode,
            ("POST", "/v1/token/decode"): self.decode,
        }

    def check_access(self, request):
        super().check_access(request)
        if request.path not in OPEN_PATHS and not self.has_key(request):
            raise self.refusal(401, "Invalid API key")

    def invalid(self, name, problem):
        return self.refusal(422, [{"type": "value_error", "loc": ["body", name], "msg": problem}])

    def fail_stream(self, connection, status, message):
        connection.send_chunk(sse({"error": {"message": message, "trace": None}}))
        connection.end_stream()

    def models(self):
        quirks = self.engine.quirks
        names = [*quirks.folders, *([self.engine.model] if quirks.is_loaded else [])]
        return {"object": "list", "data": [card(name) for name in names]}

    def current_model(self, request, connection):
        self._need_model()
        parameters = {
            "max_seq_len": self.engine.context,
            "cache_size": self.engine.context,
            "max_batch_size": self.engine.slots,
            "prompt_template": "from_tokenizer_config" if self.engine.has_chat_template else None,
            "use_vision": False,
        }
        return card(self.engine.model) | {"parameters": parameters}

    def props(self, request, connection):
        self._need_model()
        return {
            "total_slots": self.engine.slots,
            "chat_template": "{{ messages }}" if self.engine.has_chat_template else "",
            "default_generation_settings": {"n_ctx": self.engine.context},
        }

    def encode(self, request, connection):
        self._need_model()
        if (text := self.read(request).get("text")) is None:
            raise self.invalid("text", "Field required")
        if isinstance(text, list):
            text = self.chat_prompt(text, continuing=True)  # no generation prompt is added
        ids = tokenizer.encode(text)
        return {"tokens": ids, "length": len(ids)}

    def decode(self, request, connection):
        self._need_model()
        return {"text": tokenizer.decode(self.read(request)["tokens"])}

    def chat_prompt(self, messages, continuing=False):
        if not self.engine.has_chat_template:
            message = "Chat completions are disabled because a prompt template is not set."
            raise self.refusal(422, message)
        return super().chat_prompt(messages, continuing)

    def parse(self, request):
        body = self.read(request)
        self.check_ranges(body, RANGES)
        self._need_model()
        opens_a_turn = body.get("add_generation_prompt", True)
        if is_chat(request) and body.get("continue_final_message") and opens_a_turn:
            message = "continue_final_message requires add_generation_prompt to be false"
            raise self.refusal(422, message)
        prompt = self.prompt_of(request, body, continuing=not opens_a_turn)
        limit = self._reply_limit(tokenizer.count(prompt), asked_tokens(body))
        return self.job(body, prompt, limit, body.get("n", 1))

    def opening(self, index):
        """No delta has a role."""
        return ()

    def events(self, generation):
        """The last finish reason waits for the usage and shares its event."""
        if not stream_option(generation, "include_usage"):
            yield from super().events(generation)
            return
        unfinished, last = len(generation.job.prompts), {}
        for event in super().events(generation):
            if not event["choices"]:
                yield event | last
                continue
            unfinished -= bool(event["choices"][0]["finish_reason"])
            if unfinished:
                yield event
            else:
                last = event

    def _need_model(self):
        if not self.engine.quirks.is_loaded:
            raise self.refusal(503, "No models are currently loaded.")

    def _reply_limit(self, size, asked):
        context = self.engine.context
        if size > context:
            problem = f"Prompt length {size}"
        elif size + (asked or 0) > context:
            problem = f"Initial job allocation requires {size + asked} cache tokens, which"
        else:
            return asked or context - size
        error = {
            "message": f"{problem} exceeds the available context size of {context} tokens",
            "type": "invalid_request_error",
            "param": None,
            "code": "context_length_exceeded",
        }
        raise Refusal(400, {"error": error})


def card(name):
    return {"id": name, "object": "model", "created": 0, "owned_by": "tabbyAPI", "parameters": None}
