"""Any server that speaks OpenAI's API. Only standard fields are sent: some refuse all others."""

import re
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, ClassVar

from llm_server.errors import BackendError, InvalidRequest
from llm_server.features import Feature
from llm_server.generation import Delta, Generation, Json, Kind
from llm_server.llm.base import Deltas, EngineInfo, EngineSettings, LLMBackend
from llm_server.llm.batches import as_probabilities, scores_in, vectors_in
from llm_server.llm.chunks import read_chunks
from llm_server.llm.kinds import kind_by_trial
from llm_server.llm.listing import context_sizes, is_llama_swap, listed_models
from llm_server.sampling import ANY, INT64, Rule, Rules, translate
from llm_server.tasks import Batch, Embedding, Outputs, Rerank
from llm_server.wire.failures import EngineRefusal

if TYPE_CHECKING:
    from llm_server.wire.transport import Transport

_MANY_MODELS = 24

_SCHEMA_FIELDS = {"json_schema", "structured_outputs"}
# Fields that a request does not need, each with the words of an engine that refuses it.
_DISPENSABLE = {
    "stream_options": r"stream_options|include_usage|continuous_usage_stats",
    "generation_config": r"generation_config",
    "stop": r"""['"`]stop['"`]|parameter:? stop\b""",  # we stop the reply ourselves
    "max_tokens": r"max_completion_tokens",  # which it then gets instead
}
_CHAT_STOPS = "stop, in chats"  # left out once a model has reasoned, which they would cut short

RULES: Rules = {
    "temperature": Rule(0, 2),
    "top_p": Rule(1e-6, 1),
    "presence_penalty": Rule(-2, 2),
    "frequency_penalty": Rule(-2, 2),
    "seed": Rule(0, INT64),
    "logit_bias": ANY,
}


class OpenAIBackend(LLMBackend):
    mode = "openai"
    rules = RULES
    # What OpenAI's API has. An engine that lacks one of these is taken to refuse it.
    supports: ClassVar[frozenset[Feature]] = frozenset(
        {
            "tools",
            "forced_tool",
            "images",
            "audio",
            "choices",
            "schema",
            "logprobs",
            "echo",
            "suffix",
        }
    )
    max_stop_strings: ClassVar[float] = 4
    stream_options: ClassVar[Json] = {"include_usage": True}
    trimming: ClassVar[Json] = {}  # the fields that have it cut a batch's long inputs itself
    options: ClassVar[frozenset[str]] = frozenset(
        {"tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"}
        | {"logprobs", "top_logprobs", "echo", "suffix"}
    )

    def __init__(self, settings: EngineSettings, transport: "Transport") -> None:
        super().__init__(settings, transport)
        self._left_out: dict[str, frozenset[str]] = {}  # by model
        self._kinds: dict[str, Kind | None] = {}
        self._gives_logits: set[str] = set()
        self._has_sought_root = False
        self._is_hosted: bool | None = None

    def probe(self) -> EngineInfo:
        listed = self.list_models()
        if self._is_hosted is None:
            self._is_hosted = self.mode == "openai" and self._seems_hosted(listed)
        is_vendors = len(listed) >= (2 if self.settings.api_key else _MANY_MODELS)
        is_own = is_llama_swap(listed) or self.settings.swaps_models
        return EngineInfo(
            context_sizes(listed),
            swaps_models=is_llama_swap(listed),
            is_hosted=self._is_hosted,
            is_catalogue=self._is_hosted and is_vendors and not is_own,
            api_root=self.transport.api_root,
        )

    def list_models(self) -> list[Json]:
        listed = listed_models(self.transport)
        if listed is None and not self.settings.model:
            raise BackendError("has no list of models, so `model` must name one")
        if listed is None and not self._has_sought_root:
            self._seek_root()
        return listed or []

    def _seek_root(self) -> None:
        """With no list, the chat route tells: it refuses an empty body, but not with 404."""
        for root in (self.transport.api_root, self.transport.other_root):
            try:
                self.transport.call(f"{root}/chat/completions", {})
            except BackendError as error:
                if error.status in (None, 401, 403):
                    raise
                if error.status in (404, 405):
                    continue
            except InvalidRequest:
                pass
            self.transport.api_root = root
            break
        self._has_sought_root = True

    def _seems_hosted(self, listed: list[Json]) -> bool:
        """An engine of one's own has a health route, as a rule, and few models."""
        if self.settings.api_key or len(listed) >= _MANY_MODELS:
            return True
        try:
            self.transport.read("/health")
        except (BackendError, InvalidRequest):
            return True
        return False

    def kinds_of(self, info: EngineInfo, if_both: Kind) -> dict[str, Kind]:
        """Each is asked until it has answered. An engine that would have to load it is not."""
        models = info.contexts
        for model in () if self.settings.swaps_models or info.swaps_models else models:
            if model not in self._kinds:
                with suppress(BackendError):
                    self._kinds[model] = kind_by_trial(self.transport, model, if_both)
        return {model: kind for model in models if (kind := self._kinds.get(model))}

    def enforces(self, stop: tuple[str, ...]) -> bool:
        # All or none: an engine that stopped at one could leave us the first half of another.
        return len(stop) <= self.max_stop_strings

    def stops_itself(self, generation: Generation) -> bool:
        left_out = self._left_out.get(generation.model, ())
        is_withheld = "stop" in left_out or (_CHAT_STOPS in left_out and generation.messages)
        return not is_withheld and self.enforces(generation.stop)

    def generate(self, generation: Generation) -> Deltas:
        """Before any text, a request is sent again without a field that stood in its way. If that
        works, the field is left out from then on."""
        left_out = known = self._left_out.get(generation.model, frozenset())
        has_begun = False
        while True:
            body = _without(self.request_body(generation), left_out)
            try:
                with (
                    self.transport.stream(self.route(generation), body) as chunks,
                    closing(
                        read_chunks(chunks, generation.choices, self.transport.failure)
                    ) as deltas,
                ):
                    for delta in deltas:
                        if not has_begun and (has_begun := bool(delta.text or delta.extra)):
                            if _may_stop_in_reasoning(body, delta):
                                left_out, has_begun = left_out | {_CHAT_STOPS}, False
                                break
                            if left_out != known:
                                self._left_out[generation.model] = left_out
                        yield delta
                    else:
                        return
            except (BackendError, InvalidRequest) as error:
                verdict = self.refusals.sort(error)
                if has_begun or not (refused := _named_in(verdict, body)):
                    raise verdict from None
                left_out |= {refused}

    def embed(self, batch: Embedding) -> Outputs:
        body: Json = {"input": batch.inputs, "encoding_format": "float"}
        body |= {"dimensions": batch.dimensions} if batch.dimensions else {}
        return vectors_in(self._pool("/embeddings", batch, body))

    def rerank(self, batch: Rerank) -> Outputs:
        body = {"query": batch.query, "documents": batch.inputs, "top_n": len(batch.inputs)}
        scores = scores_in(self._pool("/rerank", batch, body))
        if not all(0 <= score <= 1 for (score,) in scores.rows):
            self._gives_logits.add(batch.model)
        return as_probabilities(scores) if self.gives_logits(batch.model) else scores

    def gives_logits(self, model: str) -> bool:
        """Whether its scores are raw. Clients' thresholds expect 0 to 1."""
        return model in self._gives_logits

    def _pool(self, route: str, batch: Batch, body: Json) -> Any:
        body |= {"model": batch.model, **(self.trimming if batch.trim else {})}
        try:
            return self.transport.call(self.transport.api_root + route, body)
        except (BackendError, InvalidRequest) as error:
            raise self.refusals.sort(error) from None

    def needs_do_sample(self, generation: Generation) -> bool:
        return self.settings.do_sample

    def route(self, generation: Generation) -> str:
        route = "/completions" if generation.messages is None else "/chat/completions"
        return self.transport.api_root + route

    def request_body(self, generation: Generation) -> Json:
        body = translate(generation.samplers, self.rules)
        body["model"] = generation.model
        body["max_tokens"] = generation.max_tokens
        # Even for a blocking client: only a stream can be watched, cancelled and continued.
        body["stream"] = True
        body["stream_options"] = self.stream_options
        if generation.messages is None:
            body["prompt"] = generation.batch or generation.memory + generation.prompt
        else:
            body["messages"] = generation.messages
        if self.needs_do_sample(generation):
            body["generation_config"] = '{"do_sample": true}'
        if generation.n > 1:
            body["n"] = generation.n
        if generation.stop and self.enforces(generation.stop):
            body["stop"] = generation.stop
        for name in generation.options.keys() & self.options:
            body[name] = generation.options[name]
        return body if self.options & _SCHEMA_FIELDS else _with_schema_as_format(body, generation)


def _with_schema_as_format(body: Json, generation: Generation) -> Json:
    """For engines that take a JSON schema only in OpenAI's way."""
    if schema := schema_of(generation):
        wrapped = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        if "json_schema" not in body.get("response_format", ()):
            body["response_format"] = wrapped
    return body


def schema_of(generation: Generation) -> Json | None:
    """In whichever of the three ways the client gave it."""
    options = generation.options
    wrapped = options.get("response_format", {}).get("json_schema")
    schema = wrapped.get("schema") if isinstance(wrapped, dict) else None
    found: Json | None = (
        schema or options.get("json_schema") or options.get("structured_outputs", {}).get("json")
    )
    return found


def _without(body: Json, fields: frozenset[str]) -> Json:
    if _CHAT_STOPS in fields and "messages" in body:
        fields |= {"stop"}
    if "max_tokens" in fields and "messages" in body:
        body["max_completion_tokens"] = body["max_tokens"]
    elif "max_tokens" in fields:
        fields -= {"max_tokens"}
    return {name: value for name, value in body.items() if name not in fields} if fields else body


def _named_in(error: Exception, body: Json) -> str | None:
    if isinstance(error, EngineRefusal):
        for name, words in _DISPENSABLE.items():
            if (
                name in body
                and re.search(words, str(error))
                and (name != "max_tokens" or "messages" in body)
            ):
                return name
    return None


def _may_stop_in_reasoning(body: Json, delta: Delta) -> bool:
    is_reasoning = any(name.startswith("reasoning") for name in delta.extra or ())
    return is_reasoning and "stop" in body and "messages" in body
