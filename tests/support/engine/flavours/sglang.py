"""SGLang 1.0.1, from its source: it has not been run."""

from dataclasses import dataclass

from tests.support.engine import tokenizer
from tests.support.engine.flavours.base import Refusal
from tests.support.engine.flavours.compatible import DONE, is_chat, sse
from tests.support.engine.flavours.plain import Plain, asked_tokens, ends_with_assistant

RANGES = {
    "temperature": (lambda value: value >= 0, "a non-negative finite number"),
    "top_p": (lambda value: 0 < value <= 1, "in (0, 1]"),
    "top_k": (lambda value: value == -1 or value >= 1, "-1 (disable) or at least 1"),
    "min_p": (lambda value: 0 <= value <= 1, "in [0, 1]"),
    "repetition_penalty": (lambda value: 0 < value <= 2, "in (0, 2]"),
    "presence_penalty": (lambda value: -2 <= value <= 2, "in [-2, 2]"),
    "frequency_penalty": (lambda value: -2 <= value <= 2, "in [-2, 2]"),
}
ROLES = {"system", "user", "assistant", "tool", "function", "developer"}
OPEN_PREFIXES = ("/health", "/ready", "/metrics")


class Sglang(Plain):
    sends_headers_early = False

    @dataclass
    class Quirks:
        is_generation: bool = True
        old_wording: bool = False  # of "too long", as earlier releases put it

    def __init__(self, engine):
        super().__init__(engine)
        self.routes |= {
            ("GET", "/health"): lambda *_: "",  # the real one makes a token
            ("GET", "/ready"): lambda *_: "",
            ("GET", "/model_info"): self.model_info,
            ("GET", "/v1/loads"): self.loads,
            ("GET", "/api/tags"): lambda *_: {"models": [{"name": engine.model}]},
        }
        for prefix in ("", "/v1"):
            self.routes["POST", f"{prefix}/tokenize"] = self.tokenize
            self.routes["POST", f"{prefix}/detokenize"] = self.detokenize

    def check_access(self, request):
        super().check_access(request)
        if not request.path.startswith(OPEN_PREFIXES) and not self.has_key(request):
            raise Refusal(401, {"error": "Unauthorized"})

    def error_body(self, status, message):
        kind = "BadRequestError" if status == 400 else "InternalServerError"
        return {"object": "error", "message": message, "type": kind, "param": None, "code": status}

    def invalid(self, name, problem):
        return self.refusal(400, f"{name} {problem}")

    def fail_stream(self, connection, status, message):
        connection.send_chunk(sse({"error": self.error_body(status, message)}))
        connection.send_chunk(DONE)
        connection.end_stream()

    def models(self):
        name = self.engine.model
        model = {"id": name, "object": "model", "created": 0, "owned_by": "sglang", "root": name}
        model |= {"parent": None, "max_model_len": self.engine.context}
        return {"object": "list", "data": [model]}

    def model_info(self, request, connection):
        name, generates = self.engine.model, self.engine.quirks.is_generation
        return {"model_path": name, "served_model_name": name, "is_generation": generates}

    def loads(self, request, connection):
        load = {
            "dp_rank": 0,
            "num_running_reqs": len(self.engine.running),
            "num_waiting_reqs": 0,
            "token_usage": 0.0,
            "max_running_requests": self.engine.slots,
        }
        return {"version": "1.0.1", "loads": [load]}

    def tokenize(self, request, connection):
        body = self.read(request)
        if ("prompt" in body) == ("messages" in body):
            raise self.refusal(400, "Give either 'prompt' or 'messages'.")
        ids = tokenizer.encode(body["prompt"] if "prompt" in body else self._templated(body))
        # The tokenizer's limit, which need not be the server's.
        return {"tokens": ids, "count": len(ids), "max_model_len": self.engine.context * 4}

    def detokenize(self, request, connection):
        return {"text": tokenizer.decode(self.read(request)["tokens"])}

    def parse(self, request):
        body = self.read(request)
        self.check_ranges(body, RANGES)
        chat = is_chat(request)
        prompt = self._templated(body) if chat else self.prompt_of(request, body)
        asked = asked_tokens(body) if chat else body.get("max_tokens", 16)
        limit = self._reply_limit(tokenizer.count(prompt), asked)
        return self.job(body, prompt, limit, body.get("n", 1))

    def _templated(self, body):
        if not (messages := body.get("messages")):
            raise self.refusal(400, "Messages cannot be empty.")
        if any(message.get("role") not in ROLES for message in messages):
            raise self.invalid("role", f"must be one of {sorted(ROLES)}")
        continuing = ends_with_assistant(messages) and body.get("continue_final_message", False)
        if ends_with_assistant(messages) and not continuing:
            messages = [*messages[:-1], messages[-1] | {"role": "user"}]
        return self.chat_prompt(messages, continuing)

    def _reply_limit(self, size, asked):
        context = self.engine.context
        limit = f"This model's maximum context length is {context} tokens on this server."
        if size >= context and self.engine.quirks.old_wording:
            message = f"The input ({size} tokens) is longer than the model's context length"
            raise self.refusal(400, f"{message} ({context} tokens).")
        if size >= context:
            message = f"Input length ({size} tokens) exceeds the maximum allowed length"
            raise self.refusal(400, f"{message} ({context} tokens). {limit}")
        if asked and size + asked > context:
            message = "Requested token count exceeds the model's maximum context length."
            total = f"You requested a total of {size + asked} tokens"
            raise self.refusal(400, f"{message} {limit} {total}")
        return asked or context - size
