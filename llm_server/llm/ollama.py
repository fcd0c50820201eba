"""Ollama, on its native routes. Its OpenAI ones put a raw prompt through the chat template, and
cut a long one in silence."""

import re
import time
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llm_server.errors import MALFORMED, BackendError, InvalidRequest
from llm_server.features import Feature
from llm_server.generation import Delta, Generation, Json, Kind
from llm_server.generation_options import JsonOutput
from llm_server.llm.base import Deltas, EngineInfo, LLMBackend
from llm_server.llm.chat_form import (
    ChatForm,
    effort_of,
    without_boolean_schemas,
)
from llm_server.llm.chunks import completion_logprobs
from llm_server.llm.error_patterns import ErrorPatterns
from llm_server.llm.listing import kind_by_name, may_pass
from llm_server.llm.ollama_messages import as_call, call_schema, native_messages
from llm_server.sampling import INT32, Rule, Rules, translate, usual
from llm_server.tasks import Embedding, Outputs
from llm_server.wire.endpoint import EngineSettings
from llm_server.wire.failures import EngineRefusal, status_in
from llm_server.wire.framing import json_records

if TYPE_CHECKING:
    from llm_server.wire.transport import Transport

RULES: Rules = {
    **usual("temperature", "top_p", "top_k", "min_p", "typical_p", "presence_penalty"),
    **usual("frequency_penalty", "seed"),
    "repetition_penalty": Rule(0.01, name="repeat_penalty"),
    "repetition_range": Rule(-1, INT32, "repeat_last_n"),
}
_ERROR_PATTERNS = ErrorPatterns(
    requests=r"must be of type|invalid format|invalid JSON schema|illegal base64|unknown format",
    missing={
        "does not support tools": "tools",
        "missing data required for image": "images",
        "does not support insert": "suffix",
    },
)
_SMALLEST_DEFAULT_CONTEXT = 4096  # the server's own default shows only once a model is loaded
_SHOWING_SECONDS = 2  # in one probe; the other models are asked about in the next
_LEVELS = {None: "low", "minimal": "low", "low": "low"}
_OWN_CONTEXT = re.compile(r"^num_ctx\s+(\d+)", re.MULTILINE)
_NEEDS: dict[Feature, str] = {"tools": "tools", "images": "vision", "suffix": "insert"}


@dataclass
class _Model:
    digest: object = None
    abilities: list[str] | None = None  # None where it does not tell
    trained_context: int | None = None
    own_context: int | None = None  # from its Modelfile
    loaded_context: int | None = None  # when it was last seen loaded

    def can(self, ability: str) -> bool:
        return self.abilities is None or ability in self.abilities


class OllamaBackend(LLMBackend):
    mode = "ollama"
    rules = RULES
    owned_by = ""
    default_slots = 1
    supports = frozenset({"tools", "forced_tool", "images", "schema", "logprobs", "prefill"})
    supports |= {"suffix"}
    chat_form = ChatForm(mend_tool=without_boolean_schemas)
    error_patterns = _ERROR_PATTERNS

    def __init__(self, settings: EngineSettings, transport: "Transport") -> None:
        super().__init__(settings, transport)
        self._models: dict[str, _Model] = {}
        self._default_context = _SMALLEST_DEFAULT_CONTEXT

    def recognises(self, listed: list[Json] | None) -> bool:
        with suppress(BackendError, InvalidRequest, *MALFORMED):
            call = self.transport.call
            return "version" in call("/api/version") and "models" in call("/api/tags")
        return False

    def probe(self) -> EngineInfo:
        listed = {str(tag["name"]): tag for tag in self.transport.call("/api/tags")["models"] or ()}
        models = self._describe(listed)
        running = self.transport.call_if_there("/api/ps")
        loaded = {
            entry["name"]: entry.get("context_length")
            for entry in (running or {}).get("models") or ()
        }
        for name in loaded.keys() & models.keys():
            model = models[name]
            model.loaded_context = loaded[name]
            if loaded[name] and not model.own_context and loaded[name] != model.trained_context:
                self._default_context = loaded[name]
        return EngineInfo(
            {name: self._context_size(model) for name, model in models.items()},
            unsupported={
                name: frozenset(
                    feature for feature, needed in _NEEDS.items() if not model.can(needed)
                )
                for name, model in models.items()
            },
            kinds={name: _kind(name, model) for name, model in models.items() if model.abilities},
            thinkers=frozenset(
                name for name in models if "thinking" in (models[name].abilities or ())
            ),
            swaps_models=True,
            loaded=None if running is None else tuple(loaded),
            remote=frozenset(name for name, tag in listed.items() if tag.get("remote_host")),
        )

    def _describe(self, listed: dict[str, Json]) -> dict[str, _Model]:
        """Showing a model loads nothing."""
        digests = {(name, tag.get("digest")) for name, tag in listed.items()}
        known = {name: old for name, old in self._models.items() if (name, old.digest) in digests}
        deadline = time.monotonic() + _SHOWING_SECONDS
        for name in listed.keys() - known.keys():
            if time.monotonic() < deadline and (model := self._show(name, listed[name])):
                known[name] = model
        self._models = known
        return {name: known.get(name) or _Model() for name in listed}

    def _show(self, name: str, listed: Json) -> _Model | None:
        model = _Model(listed.get("digest"))
        try:
            _fill_in(model, self.transport.call("/api/show", {"model": name}))
        except (BackendError, InvalidRequest) as error:  # one broken model is no outage
            return None if may_pass(error) else model
        return model

    def _context_size(self, model: _Model) -> int:
        wanted = model.loaded_context or model.own_context or self._default_context
        return int(min(wanted, model.trained_context or wanted))

    def unload(self, models: list[str]) -> bool:
        for model in models:
            self.transport.call("/api/generate", {"model": model, "keep_alive": 0, "stream": False})
        return True

    def stops_itself(self, generation: Generation) -> bool:
        return generation.messages is None and not generation.names_stop

    def generate(self, generation: Generation) -> Deltas:
        route = "/api/generate" if generation.messages is None else "/api/chat"
        try:
            with self.transport.stream(route, self.adapted_body(generation)) as chunks:
                deltas = self._deltas(chunks, is_chat=generation.messages is not None)
                yield from as_call(deltas) if "forced_tool" in generation.features() else deltas
        except (BackendError, InvalidRequest) as error:
            raise self.error_patterns.classify(error) from None

    def embed(self, batch: Embedding) -> Outputs:
        if not all(isinstance(text, str) for text in batch.inputs):
            raise EngineRefusal("This model's engine takes text only, not token ids.")
        body: Json = {"model": batch.model, "input": batch.inputs, "truncate": batch.trim}
        if self.settings.context_size:
            body["options"] = {"num_ctx": self.settings.context_size}
        try:
            answer = self.transport.call("/api/embed", body)
        except (BackendError, InvalidRequest) as error:
            raise self.error_patterns.classify(error) from None
        vectors = [array("d", vector) for vector in answer["embeddings"]]
        return Outputs(vectors, int(answer.get("prompt_eval_count") or 0))

    def _deltas(self, chunks: Iterator[bytes], is_chat: bool) -> Deltas:
        calls = offset = 0
        for record in json_records(chunks):
            if record.get("error"):
                raise self.transport.failure(status_in(record), record)
            message = record.get("message") or record
            delta = Delta(message.get("content" if is_chat else "response") or "")
            if thought := message.get("thinking"):
                delta.extra = {"reasoning": thought}
            if made := message.get("tool_calls"):  # each comes whole
                numbered = [call | {"index": at} for at, call in enumerate(made, calls)]
                delta.extra = (delta.extra or {}) | {"tool_calls": numbered}
                calls = calls + len(made)
            if scores := record.get("logprobs"):
                scores = [{"top_logprobs": [], **score} for score in scores]
                in_chat = {"content": scores}
                delta.logprobs = in_chat if is_chat else completion_logprobs(scores, offset)
                offset += len(delta.text)
            if record.get("done"):
                is_cut = record.get("done_reason") == "length"
                delta.finish_reason = "length" if is_cut else "tool_calls" if calls else "stop"
                delta.usage = {
                    "prompt_tokens": record.get("prompt_eval_count"),
                    "completion_tokens": record.get("eval_count"),
                }
            yield delta

    def request_body(self, generation: Generation) -> Json:
        model, asked = self._models.get(generation.model) or _Model(), generation.options
        options = translate(generation.samplers, self.rules)
        options["num_predict"] = generation.max_tokens
        if self.settings.context_size:  # otherwise its own stands: another would reload the model
            options["num_ctx"] = self.settings.context_size
        body: Json = {"model": generation.model, "options": options, "stream": True}
        body |= {"truncate": False, "shift": False}  # It would cut a long prompt in silence.
        if generation.messages is None:
            body["prompt"] = generation.memory + generation.prompt
            # Only the model's template can place a suffix, and a raw prompt passes that by.
            body |= {"suffix": asked.suffix} if asked.suffix else {"raw": True}
            # Not in a chat, where they would cut reasoning short and replace the template's own.
            if generation.stop and self.stops_itself(generation):
                options["stop"] = generation.stop
        else:
            tools = self.chat_form.tools(asked.tools.callable if asked.tools else [])
            body["messages"] = native_messages(generation.messages)
            body |= {"tools": tools} if tools else {}
            if model.can("thinking") and (think := _think(generation)) is not None:
                body["think"] = think
        if asked.tools and "forced_tool" in generation.features():
            body["format"] = call_schema(asked.tools.callable)
        elif isinstance(asked.output, JsonOutput):
            body["format"] = asked.output.schema or "json"
        if asked.logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": asked.logprobs}
        return body


def _fill_in(model: _Model, shown: Json) -> None:
    facts = shown.get("model_info") or {}
    own = _OWN_CONTEXT.search(shown.get("parameters") or "")
    model.abilities = shown.get("capabilities")
    model.trained_context = facts.get(f"{facts.get('general.architecture')}.context_length")
    model.own_context = int(own[1]) if own else None


def _kind(name: str, model: _Model) -> Kind:
    """Ollama calls a reranker an embedding model, and gives vectors that mean nothing."""
    if model.can("completion"):
        return "chat"
    return "rerank" if kind_by_name(name) == "rerank" else "embedding"


def _think(generation: Generation) -> bool | str | None:
    thinking = generation.options.thinking
    effort = thinking.effort or (effort_of(thinking.budget) if thinking.budget else None)
    if "gpt-oss" in generation.model and (effort or thinking.enabled is False):
        return _LEVELS.get(effort, effort if effort == "medium" else "high")  # It is never off.
    return True if effort else thinking.enabled
