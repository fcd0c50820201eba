"""llama.cpp's llama-server, build 9222."""

import json
import threading
import weakref
from dataclasses import dataclass, replace
from functools import partial

from tests.support.engine import retrieval, tokenizer
from tests.support.engine.faults import Fault, Status
from tests.support.engine.flavours import compatible
from tests.support.engine.flavours.base import as_list, given, has_lone_surrogate, is_number
from tests.support.engine.flavours.compatible import Compatible, is_chat, sse, stream_option
from tests.support.engine.flavours.llamacpp_router import Router
from tests.support.engine.generation import Job

OPEN_PATHS = {"/health", "/v1/health", "/v1/models"}
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
NO_IMAGES = (
    "image input is not supported - hint: if this is unexpected, you may need to provide the mmproj"
)
NO_METRICS = "This server does not support metrics endpoint. Start it with `--metrics`"
NOT_STARTED_FOR = "This server does not support {0}. Start it with `--{0}`"
NULL_FOR_TEXT = "[json.exception.type_error.302] type must be string, but is null"
TOO_LARGE = (
    "input ({} tokens) is too large to process. "
    "increase the physical batch size (current batch size: {})"
)


class PoolIsFull(Fault):
    message = "Context size has been exceeded."

    def strike(self, generation, flavour):
        connection = generation.connection
        if connection.is_streaming:
            connection.send_chunk(sse(flavour.error_body(500, self.message)))
            connection.end_stream()
        else:
            Status(500, message=self.message).strike(generation, flavour)


class LlamaCpp(Compatible):
    stream_type = "text/event-stream"
    sends_headers_early = False

    @dataclass
    class Quirks:
        shared_pool: bool = False  # as without -np: all slots together have `context` tokens
        refuses_images: bool = False
        has_metrics: bool = True
        models: dict | None = None  # turns on router mode: each model's context by its name
        flags: dict | None = None  # in router mode: more of a model's flags, by its name
        models_max: int = 1
        load_delay: float = 0.0

    def __init__(self, engine):
        super().__init__(engine)
        self._router = Router(self) if engine.quirks.models else None
        self._overflowed = weakref.WeakSet()
        self._pool_lock = threading.Lock()
        self.routes |= {
            ("GET", "/v1/health"): self.routes["GET", "/health"],
            ("GET", "/props"): self.props,
            ("GET", "/slots"): self.slots,
            ("GET", "/metrics"): self.metrics,
            ("POST", "/tokenize"): self.tokenize,
            ("POST", "/detokenize"): self.detokenize,
            ("POST", "/apply-template"): self.apply_template,
            ("POST", "/infill"): self.infill,
            ("POST", "/v1/embeddings"): self.embed,
            ("POST", "/v1/rerank"): self.rerank,
        }

    def handle(self, request, connection):
        if self._router and not request.path.startswith("/stand-in/"):
            self._router.handle(request, connection)
        else:
            super().handle(request, connection)

    def path_of(self, request):
        return request.route

    def check_access(self, request):
        super().check_access(request)
        if request.route not in OPEN_PATHS and not self.has_key(request):
            raise self.refusal(401, "Invalid API Key")

    def no_route(self, request, connection):
        raise self.refusal(404, "File Not Found")

    def error_body(self, status, message, **details):
        kind = ERROR_TYPES.get(status, "server_error")
        return {"error": {"code": status, "message": message, "type": kind, **details}}

    def models(self):
        name = self.engine.model
        model = {
            "id": name,
            "aliases": [name],
            "object": "model",
            "created": 0,
            "owned_by": "llamacpp",
            "meta": {"n_ctx": self.engine.context, "n_ctx_train": self.engine.context * 4},
        }
        return {"models": [{"name": name, "model": name}], "object": "list", "data": [model]}

    def props(self, request, connection):
        return {
            "default_generation_settings": {"params": {}, "n_ctx": self.engine.context},
            "total_slots": self.engine.slots,
            "model_alias": self.engine.model,
            "chat_template": "{{ messages }}" if self.engine.has_chat_template else "",
            "build_info": "b1-3c585b3",
        }

    def slots(self, request, connection):
        busy = len(self.engine.running)
        return [
            {"id": slot, "n_ctx": self.engine.context, "is_processing": slot < busy}
            for slot in range(self.engine.slots)
        ]

    def metrics(self, request, connection):
        if not self.engine.quirks.has_metrics:
            raise self.refusal(501, NO_METRICS)
        running = len(self.engine.running)
        return f"llamacpp:requests_processing {running}\nllamacpp:requests_deferred 0\n"

    def tokenize(self, request, connection):
        return {"tokens": tokenizer.encode(self._read(request).get("content", ""))}

    def detokenize(self, request, connection):
        return {"content": tokenizer.decode(self._read(request).get("tokens", []))}

    def apply_template(self, request, connection):
        return {"prompt": self._templated(self._read(request))}

    def infill(self, request, connection):
        body = self._read(request)
        prompt = body["input_suffix"] + body["input_prefix"]
        size = tokenizer.count(prompt)

        def send(generation):
            for step in generation.steps():
                connection.send_chunk(sse({"content": step.text, "stop": False}))
            counts = {"tokens_evaluated": size, "tokens_predicted": generation.tokens}
            kind = "limit" if step.finish_reason == "length" else "eos"
            connection.send_chunk(sse({"content": "", "stop": True, "stop_type": kind} | counts))
            connection.end_stream()

        job = Job([prompt], size, self._reply_limit(size, body), True, as_list(body.get("stop")))
        self.engine.generate(request, connection, job, send)

    def embed(self, request, connection):
        """A reranker answers too, with vectors that mean nothing. `dimensions` is ignored."""
        model, body = self.engine.model, self._read(request)
        if self.engine.kind == "chat":
            raise self.refusal(501, NOT_STARTED_FOR.format("embeddings"))
        if request.body.get("encoding_format", "float") is None:
            raise self.refusal(500, NULL_FOR_TEXT)
        if not (texts := compatible.raw_prompts(body["input"])):
            raise self.refusal(500, '"prompt" must not be empty')
        vectors = [retrieval.vector(text, model) for text in texts]
        self._pool(request, connection, texts, partial(retrieval.embedding_list, model, vectors))

    def rerank(self, request, connection):
        if self.engine.kind != "rerank":
            raise self.refusal(501, NOT_STARTED_FOR.format("reranking"))
        body = self._read(request)
        query, documents = body["query"], body["documents"]
        if not documents or not all(isinstance(document, str) for document in documents):
            raise self.refusal(400, '"documents" must be a non-empty string array')
        scores = [retrieval.raw_score(query, document) for document in documents]
        ranking = partial(retrieval.ranking, self.engine.model, scores, body.get("top_n"))
        self._pool(request, connection, [f"{query} {it}" for it in documents], ranking)

    def _pool(self, request, connection, texts, body_for):
        if (size := max(map(tokenizer.count, texts))) > self.engine.context:
            raise self.refusal(500, TOO_LARGE.format(size, self.engine.context))
        retrieval.answer(self.engine, request, connection, texts, body_for)

    def parse(self, request):
        body = self._read(request)
        if self.engine.kind != "chat":
            raise self.refusal(500, "the current context does not logits computation. skipping")
        chat = is_chat(request)
        if not chat and "prompt" not in body:
            raise self.refusal(400, "[json.exception.out_of_range.403] key 'prompt' not found")
        if kind := compatible.unknown_schema_type(body):
            raise self.refusal(400, f"JSON schema conversion failed:\nUnrecognized schema: {kind}")
        copies = max(int(body.get("n", 1)), 1)
        if copies > self.engine.slots:
            message = "n_cmpl cannot be greater than the number of slots, please increase -np"
            raise self.refusal(400, message)
        prompts = [self._templated(body)] if chat else compatible.raw_prompts(body["prompt"])
        sizes = [tokenizer.count(prompt) for prompt in prompts]
        stop = body.get("stop")
        return Job(
            prompts=[prompt for prompt in prompts for _ in range(copies)],
            prompt_tokens=sizes[0],
            max_tokens=self._reply_limit(max(sizes), body),
            stream=bool(body.get("stream")),
            stops=as_list(stop) if chat or isinstance(stop, list) else [],
            check=self._check_pool,
        )

    def _check_pool(self, generation):
        """When the pool fills, every running reply fails, not only the last to come."""
        if not self.engine.quirks.shared_pool:
            return None
        with self._pool_lock:
            running = [other for other in self.engine.running if other not in self._overflowed]
            held = sum(other.job.prompt_tokens + other.tokens for other in running)
            if held > self.engine.context:
                self._overflowed.update(running)
            return PoolIsFull() if generation in self._overflowed else None

    def events(self, generation):
        chat = is_chat(generation.request)
        begun = set()
        for step in generation.steps():
            if chat and step.index not in begun:
                begun.add(step.index)
                role = {"role": "assistant", "content": None}
                yield {"choices": [{"finish_reason": None, "index": step.index, "delta": role}]}
            if step.text or step.delta or (step.is_token and not chat):
                yield self._event(generation, replace(step, finish_reason=None))
            if step.finish_reason:
                end = self._event(generation, replace(step, text="", delta=None, is_token=False))
                usage = {"usage": self._usage(generation, step.index)}
                yield end if chat else end | usage
                if chat and stream_option(generation, "include_usage"):
                    yield {"choices": []} | usage

    def whole(self, generation, choices):
        def content(steps):
            if not is_chat(generation.request):
                return {"text": compatible.text_of(steps)}
            message = compatible.message_of(steps)
            message["content"] = self._prefill(generation.body["messages"]) + message["content"]
            return {"message": message}

        return {
            "choices": [self._choice(generation, steps) | content(steps) for steps in choices],
            "usage": self._usage(generation),
        }

    def _event(self, generation, step):
        chat = is_chat(generation.request)
        content = {"delta": compatible.delta_of(step)} if chat else {"text": step.text}
        return {"choices": [self._choice(generation, [step]) | content]}

    def _choice(self, generation, steps):
        choice = {"finish_reason": steps[-1].finish_reason, "index": steps[-1].index}
        logprobs = compatible.chat_logprobs(generation, steps)
        if logprobs or not is_chat(generation.request):
            choice["logprobs"] = logprobs
        return choice

    def _usage(self, generation, choice=0):
        return generation.usage(choice) | {"prompt_tokens_details": {"cached_tokens": 0}}

    def _read(self, request):
        body = request.body
        if not isinstance(body, dict) or has_lone_surrogate(json.dumps(body, ensure_ascii=False)):
            raise self.refusal(500, "[json.exception.parse_error.101] parse error")
        return given(body)

    def _templated(self, body):
        if body.get("continue_final_message") and body.get("add_generation_prompt", True):
            message = "Cannot set both add_generation_prompt and continue_final_message to true."
            raise self.refusal(400, message)
        messages = body.get("messages", [])
        if self.engine.quirks.refuses_images and compatible.has_image(messages):
            raise self.refusal(500, NO_IMAGES)
        return self.chat_prompt(messages, continuing=bool(self._prefill(messages)))

    def _prefill(self, messages):
        """An assistant message that comes last is continued, asked or not."""
        ends_with_assistant = messages and messages[-1].get("role") == "assistant"
        return tokenizer.text_of(messages[-1]) if ends_with_assistant else ""

    def _reply_limit(self, prompt_tokens, body):
        context = self.engine.context
        if prompt_tokens >= context:
            raise self.refusal(
                400,
                f"request ({prompt_tokens} tokens) exceeds the available context size "
                f"({context} tokens), try increasing it",
                type="exceed_context_size_error",
                n_prompt_tokens=prompt_tokens,
                n_ctx=context,
            )
        asked = body.get("n_predict", body.get("max_completion_tokens", body.get("max_tokens")))
        room = context - prompt_tokens
        return min(asked, room) if is_number(asked) and asked >= 0 else room
