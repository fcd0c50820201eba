"""vLLM 0.32's OpenAI-compatible server."""

import itertools
from dataclasses import dataclass, field
from functools import partial

from tests.support.engine import retrieval, tokenizer
from tests.support.engine.faults import ErrorEvent
from tests.support.engine.flavours import compatible
from tests.support.engine.flavours.base import (
    Refusal,
    as_list,
    given,
    has_lone_surrogate,
    is_number,
)
from tests.support.engine.flavours.compatible import Compatible, is_chat, stream_option
from tests.support.engine.generation import FaultIsDue, Job

MAX_STOPS = 4
RANGES = {
    "temperature": (lambda value: 0 <= value <= 2, "in [0, 2]"),
    "top_p": (lambda value: 0 < value <= 1, "in (0, 1]"),
    "top_k": (lambda value: value >= -1, "0 (disable), or at least 1"),
    "min_p": (lambda value: 0 <= value <= 1, "in [0, 1]"),
    "repetition_penalty": (lambda value: value > 0, "greater than zero"),
    "presence_penalty": (lambda value: -2 <= value <= 2, "in [-2, 2]"),
    "frequency_penalty": (lambda value: -2 <= value <= 2, "in [-2, 2]"),
    "seed": (lambda value: -(2**63) <= value < 2**63, "a 64-bit integer"),
    "n": (lambda value: value >= 1, "at least 1"),
    "max_tokens": (lambda value: value >= 1, "at least 1"),
    "max_completion_tokens": (lambda value: value >= 1, "at least 1"),
    "min_tokens": (lambda value: value >= 0, "greater than or equal to 0"),
    "logprobs": (lambda value: 0 <= value <= 20, "in [0, 20]"),
    "top_logprobs": (lambda value: 0 <= value <= 20, "in [0, 20]"),
}
INTEGERS = {"top_k", "seed", "n", "max_tokens", "max_completion_tokens", "min_tokens"}
ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 503: "Service Unavailable"}
EMPTY_MESSAGE = dict.fromkeys(("refusal", "annotations", "audio", "function_call", "reasoning"))


class Vllm(Compatible):
    @dataclass
    class Quirks:
        loras: list = field(default_factory=list)  # names, listed after their base model
        embedding_model: str | None = None  # listed first, as a gateway before two engines may
        is_matryoshka: bool = False

    def __init__(self, engine):
        super().__init__(engine)
        self.routes |= {
            ("GET", "/health"): lambda *_: "",
            ("GET", "/version"): lambda *_: {"version": "0.32.0"},
            ("GET", "/load"): lambda *_: {"server_load": len(engine.running)},
            ("GET", "/metrics"): self.metrics,
            ("POST", "/tokenize"): self.tokenize,
            ("POST", "/detokenize"): self.detokenize,
        }
        if engine.kind != "chat":
            del self.routes["POST", "/v1/completions"], self.routes["POST", "/v1/chat/completions"]
            self.routes["POST", "/v1/rerank"] = self.routes["POST", "/v2/rerank"] = self.rerank
        if engine.kind == "embedding":
            self.routes["POST", "/v1/embeddings"] = self.embed

    def check_access(self, request):
        super().check_access(request)
        if request.path.startswith("/v1") and not self.has_key(request):
            raise Refusal(401, {"error": "Unauthorized"})

    def error_body(self, status, message, param=None):
        kind = ERROR_TYPES.get(status, "InternalServerError")
        return {"error": {"message": message, "type": kind, "param": param, "code": status}}

    def models(self):
        model = {
            "id": self.engine.model,
            "object": "model",
            "created": 0,
            "owned_by": "vllm",
            "root": self.engine.model,
            "parent": None,
            "max_model_len": self.engine.context,
            "permission": [],
        }
        quirks = self.engine.quirks
        adapter = {"parent": self.engine.model, "max_model_len": None}
        listed = [model, *(model | adapter | {"id": name, "root": name} for name in quirks.loras)]
        if name := quirks.embedding_model:
            listed.insert(0, model | {"id": name, "root": name, "max_model_len": 512})
        return {"object": "list", "data": listed}

    def model_of(self, generation):
        return generation.body.get("model") or self.engine.model

    def metrics(self, request, connection):
        labels = f'{{engine="0",model_name="{self.engine.model}"}}'
        return (
            f"vllm:num_requests_running{labels} {len(self.engine.running)}.0\n"
            f"vllm:num_requests_waiting{labels} 0.0\n"
        )

    def tokenize(self, request, connection):
        body = self._read(request)
        if "prompt" not in body and "messages" not in body:
            raise self._invalid("prompt", "Field required")
        ids = tokenizer.encode(body["prompt"] if "prompt" in body else self._templated(body))
        return {
            "count": len(ids),
            "max_model_len": self.engine.context,
            "tokens": ids,
            "token_strs": None,
        }

    def detokenize(self, request, connection):
        return {"prompt": tokenizer.decode(self._read(request)["tokens"])}

    def embed(self, request, connection):
        model, body = self.engine.model, self._read(request)
        if "dimensions" in body and not self.engine.quirks.is_matryoshka:
            raise self.refusal(400, f'Model "{model}" does not support matryoshka representation')
        texts = self._fitted(compatible.raw_prompts(body["input"]), body)
        size = body.get("dimensions", retrieval.DIMENSIONS)
        vectors = [retrieval.vector(text, model, size) for text in texts]
        listing = partial(retrieval.embedding_list, model, vectors)
        retrieval.answer(self.engine, request, connection, texts, listing)

    def rerank(self, request, connection):
        body = self._read(request)
        query, documents, top_n = body["query"], body["documents"], body.get("top_n") or None
        pairs = self._fitted([f"{query} {document}" for document in documents], body)
        scores = [retrieval.activated_score(query, pair[len(query) :]) for pair in pairs]
        ranking = partial(retrieval.ranking, self.engine.model, scores, top_n, documents=documents)
        retrieval.answer(self.engine, request, connection, pairs, ranking)

    def _fitted(self, texts, body):
        context = self.engine.context
        if body.get("truncate_prompt_tokens") == -1:
            return [retrieval.cut(text, context) for text in texts]
        if max(map(tokenizer.count, texts)) > context:
            raise self.refusal(400, f"This model's maximum context length is {context} tokens.")
        return texts

    def parse(self, request):
        body = self._read(request)
        if (model := body.get("model")) and model == self.engine.quirks.embedding_model:
            raise self.refusal(400, "The model does not support generation.")
        self._check_fields(body)
        chat = is_chat(request)
        prompts = [self._templated(body)] if chat else self._raw_prompts(body)
        if any(map(has_lone_surrogate, prompts)):
            raise self.refusal(400, "TextEncodeInput must be Union[TextInputSequence, Tuple]")
        kept = body.get("truncate_prompt_tokens")
        sizes = [min(size, kept or size) for size in map(tokenizer.count, prompts)]
        asked = body.get("max_completion_tokens", body.get("max_tokens", None if chat else 16))
        return Job(
            prompts=[prompt for prompt in prompts for _ in range(int(body.get("n", 1)))],
            prompt_tokens=sum(sizes),
            max_tokens=self._reply_limit(max(sizes), asked),
            stream=bool(body.get("stream")),
            stops=as_list(body.get("stop")),
            keeps_stop_text=bool(body.get("include_stop_str_in_output")),
        )

    def events(self, generation):
        if kind := compatible.unknown_schema_type(generation.body):
            generation.fault = ErrorEvent(0, f"Grammar error: Invalid type: {kind}", 400)
            raise FaultIsDue
        reports_usage = stream_option(generation, "include_usage")
        continuous = reports_usage and stream_option(generation, "continuous_usage_stats")

        def event(choice):
            return {"choices": [choice]} | ({"usage": generation.usage()} if continuous else {})

        steps = generation.steps()
        first = next(steps)  # even the role waits for it
        if is_chat(generation.request):
            for index in range(len(generation.job.prompts)):
                delta = {"role": "assistant", "content": ""}
                role = event(
                    {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
                )
                if continuous:
                    role["usage"] |= {
                        "completion_tokens": 0,
                        "total_tokens": role["usage"]["prompt_tokens"],
                    }
                yield role
        offsets = [0] * len(generation.job.prompts)
        for step in itertools.chain([first], steps):
            if is_chat(generation.request):
                content = {"delta": compatible.delta_of(step)}
            else:
                content = {"text": self._echo(generation, step.index, offsets) + step.text}
            yield event(self._choice(generation, [step], offsets[step.index]) | content)
            offsets[step.index] += len(step.text)
        if reports_usage:
            yield {"choices": [], "usage": generation.usage()}

    def whole(self, generation, choices):
        def content(steps):
            if is_chat(generation.request):
                return {"message": EMPTY_MESSAGE | compatible.message_of(steps)}
            return {"text": self._echo(generation, steps[0].index) + compatible.text_of(steps)}

        details = {"prompt_tokens_details": None, "completion_tokens_details": None}
        return {
            "choices": [self._choice(generation, steps) | content(steps) for steps in choices],
            "usage": generation.usage() | details,
        }

    def _echo(self, generation, index, offsets=None):
        is_start = not offsets or not offsets[index]
        return generation.job.prompts[index] if generation.body.get("echo") and is_start else ""

    def _choice(self, generation, steps, offset=0):
        last = steps[-1]
        chat = is_chat(generation.request)
        if chat:
            logprobs = compatible.chat_logprobs(generation, steps)
        else:
            logprobs = self._completion_logprobs(generation, steps, offset)
        choice = {"index": last.index, "logprobs": logprobs, "finish_reason": last.finish_reason}
        if last.finish_reason or not chat:
            choice["stop_reason"] = last.stop_string
        return choice | {"token_ids": None}

    def _completion_logprobs(self, generation, steps, offset):
        count = compatible.logprobs_wanted(generation)
        if count is None:
            return None
        tokens = [step.text for step in steps if step.is_token]
        return {
            "text_offset": list(itertools.accumulate(map(len, tokens), initial=offset))[:-1],
            "token_logprobs": [-0.5] * len(tokens),
            "tokens": tokens,
            "top_logprobs": [compatible.alternatives(token, count or 1) for token in tokens],
        }

    def _read(self, request):
        if not request.headers.get("content-type", "").startswith("application/json"):
            raise self.refusal(400, "Unsupported Media Type: Only 'application/json' is allowed")
        if not isinstance(body := request.body, dict):
            raise self._invalid("0", "JSON decode error")
        body = given(body)
        served = (self.engine.model, self.engine.quirks.embedding_model, *self.engine.quirks.loras)
        if (model := body.get("model")) and model not in served:
            raise self.refusal(404, f"The model `{model}` does not exist.", param="model")
        return body

    def _check_fields(self, body):
        for name, (allows, rule) in RANGES.items():
            if name not in body:
                continue
            value = body[name]
            if not is_number(value) or (name in INTEGERS and value % 1):
                raise self._invalid(name, "Input should be a valid number")
            if not allows(value):
                raise self.refusal(400, f"{name} must be {rule}, got {value}.", param=name)
        stops = as_list(body.get("stop"))
        if len(stops) > MAX_STOPS:
            rule = f"List should have at most {MAX_STOPS} items after validation, not {len(stops)}"
            raise self._invalid("stop", rule)
        if "" in stops:
            raise self.refusal(400, "stop cannot contain an empty string.")
        if body.get("n", 1) > 1 and body.get("temperature") == 0:
            raise self.refusal(400, f"n must be 1 when using greedy sampling, got {body['n']}.")
        if body.get("stream_options") and not body.get("stream"):
            message = "Stream options can only be defined when `stream=True`."
            raise self.refusal(400, message, param="stream_options")

    def _templated(self, body):
        if not body.get("messages"):
            raise self.refusal(400, compatible.NO_MESSAGES)
        continuing = body.get("continue_final_message", False)
        if continuing and body.get("add_generation_prompt", True):
            message = "continue_final_message and add_generation_prompt are not compatible."
            raise self.refusal(400, message)
        return self.chat_prompt(body["messages"], continuing)

    def _raw_prompts(self, body):
        if not body.get("prompt"):
            message = "Either prompt or prompt_embeds must be provided and non-empty."
            raise self.refusal(400, message, param="prompt")
        return compatible.raw_prompts(body["prompt"])

    def _reply_limit(self, prompt_tokens, asked):
        context = self.engine.context
        if asked and asked > context:
            message = (
                f"max_tokens={asked} cannot be greater than max_model_len={context}. Please "
                f"request fewer output tokens. (parameter=max_tokens, value={asked})"
            )
            raise self.refusal(400, message, param="max_tokens")
        if prompt_tokens > context:
            message = (
                f"This model's maximum context length is {context} tokens. However, your prompt "
                f"contains at least {context + 1} input tokens, which exceeds this limit even "
                "without any output tokens. Please reduce the length of the input prompt. "
                f"(parameter=input_tokens, value={context + 1})"
            )
            raise self.refusal(400, message, param="input_tokens")
        if prompt_tokens == context:
            message = "max_tokens must be at least 1, got 0. (parameter=max_tokens, value=0)"
            raise self.refusal(400, message, param="max_tokens")
        return min(asked or context, context - prompt_tokens)

    def _invalid(self, name, problem):
        message = f"1 validation error:\n  {{'loc': 'body.{name}', 'msg': '{problem}'}}"
        return self.refusal(400, message, param=f"body.{name}")
