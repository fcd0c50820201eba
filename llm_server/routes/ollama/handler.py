"""The handlers of Ollama's routes.

SillyTavern loses the rest of a stream once a chunk holds two lines. So all the events that are sent
together make one line, and the last line follows alone.
"""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import ClassVar

import gevent
import orjson
from flask import Response
from pydantic import BaseModel, Field

from llm_server.cluster.model import Model
from llm_server.errors import ServerError
from llm_server.events import (
    Choice,
    Content,
    Event,
    Failed,
    Finished,
    KeepAlive,
    Logprobs,
    Part,
    PartDelta,
    PartEnd,
    Reasoning,
    Text,
    ToolCall,
    Usage,
)
from llm_server.generation import Generation, Json
from llm_server.routes.http.body import validated
from llm_server.routes.http.context import error_response
from llm_server.routes.ollama.fields import OllamaChatFields, OllamaFields, OllamaGenerateFields
from llm_server.routes.request_handler import BlockingHandler, RequestHandler
from llm_server.routes.retrieval.embeddings import EmbeddingFields, as_numbers
from llm_server.tasks import Embedding
from llm_server.text.chats import arguments_of, packed_id
from llm_server.text.openai_replies import logprob_entries

NDJSON = "application/x-ndjson"

_APART_SECONDS = 0.01  # or a reverse proxy would join the last two lines into one chunk


def ollama_error(error: ServerError) -> Response:
    return error_response(error, {"error": str(error)})


def nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # clients divide by them


class OllamaHandler(RequestHandler):
    fields: ClassVar[type[OllamaFields]]
    stream_type = NDJSON
    ignores_unknown_model = True
    streaming = True

    @abstractmethod
    def content_of(self, message: Json) -> Json:
        """What a line holds, given the fields of the assistant's message."""

    def parse(self, body: Json) -> Generation:
        self.streaming = body.get("stream") is not False
        fields = validated(self.fields, body)
        generation = fields.generation(self.settings)
        self._is_empty = not (generation.prompt or generation.messages)
        self.streaming = fields.stream
        return generation

    def start(self, model: Model) -> None:
        """A request with nothing to answer asks to load or unload, which is not for members."""
        if not self._is_empty:
            return super().start(model)
        self.services.recorder.record(self.job, None)
        return self.job.mailbox.close(Finished([Choice(0, [], "stop")], Usage(0, 0)))

    def encode_reply(self, result: Finished) -> Json:
        choice = result.choices[0]
        return self._line(choice.parts, [choice.logprobs]) | self._ending(result)

    def render_error(self, error: ServerError) -> Response:
        if not self.streaming:
            return ollama_error(error)
        # Streaming, SillyTavern looks at neither the status nor the error, but shows the text.
        text = self.content_of({"role": "assistant", "content": self.as_text(error)})
        return error_response(error, {"error": str(error), **text})

    def encode(self, event: Content) -> bytes:
        if isinstance(event, Finished):
            return _dumped(self._line([]) | self._ending(event))
        if isinstance(event, Failed):
            return _dumped({"error": str(event.error)})
        return self.encode_all([event])

    def encode_keep_alive(self, event: KeepAlive) -> bytes:
        return self.encode_all([])

    def encode_all(self, events: list[Event]) -> bytes:
        scores = [event.logprobs for event in events if isinstance(event, PartDelta | Logprobs)]
        return _dumped(self._line(filter(None, map(_shown, events)), scores))

    def encode_last(self, events: list[Event]) -> Iterator[bytes]:
        *earlier, last = events
        assert isinstance(last, Finished | Failed), "it ends the stream"
        lines = [self.encode_all(earlier)] if any(map(_shown, earlier)) else []
        if isinstance(last, Failed):  # SillyTavern and Open WebUI ignore the error's own line
            lines.append(_dumped(self._line([Text(self.as_text(last.error))])))
        for line in lines:
            gevent.sleep(_APART_SECONDS)
            yield line
        gevent.sleep(_APART_SECONDS)
        yield self.encode(last)

    def _line(self, parts: Iterable[Part], scores: Iterable[Json | None] = ()) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        for part in parts:
            if isinstance(part, ToolCall):
                message.setdefault("tool_calls", []).append(_call(part))
            else:
                name = "thinking" if isinstance(part, Reasoning) else "content"
                message[name] = message.get(name, "") + part.text
        head: Json = {"model": self.model_name, "created_at": datetime.now(UTC)}
        entries = [entry for scored in scores if scored for entry in logprob_entries(scored)]
        head |= {"logprobs": entries} if entries else {}
        return {**head, **self.content_of(message), "done": False}

    def _ending(self, result: Finished) -> Json:
        job, now = self.job, time.monotonic()
        began = job.attempts[0].began if job.attempts else now
        first_token = (job.reply and job.reply.first_token) or now
        reason = "length" if result.choices[0].reason == "length" else "stop"
        return {
            "done": True,
            "done_reason": "load" if self._is_empty else reason,
            "total_duration": nanoseconds(time.time() - job.received),
            "load_duration": nanoseconds(job.place.waited or 0),
            "prompt_eval_count": result.usage.input,
            "prompt_eval_duration": nanoseconds(first_token - began),
            "eval_count": result.usage.output,
            "eval_duration": nanoseconds(now - first_token),
        }


class ChatHandler(OllamaHandler):
    api = "ollama-chat"
    fields = OllamaChatFields

    def content_of(self, message: Json) -> Json:
        return {"message": message}


class GenerateHandler(OllamaHandler):
    api = "ollama-generate"
    fields = OllamaGenerateFields

    def content_of(self, message: Json) -> Json:
        thought = {"thinking": message["thinking"]} if "thinking" in message else {}
        return {"response": message["content"], **thought}


class EmbedFields(EmbeddingFields):
    truncate: bool = True


class OldEmbedFields(BaseModel):
    prompt: str = Field(min_length=1)
    model: str = Field("", max_length=512)


class EmbedHandler(BlockingHandler):
    api = "ollama-embed"
    ignores_unknown_model = True

    def parse(self, body: Json) -> Embedding:
        return validated(EmbedFields, body).task(self.settings)

    def encode_reply(self, result: Finished) -> Json:
        return {
            "model": self.model_name,
            "embeddings": [as_numbers(row) for row in result.rows],
            "prompt_eval_count": result.usage.input,
            "total_duration": nanoseconds(time.time() - self.job.received),
        }

    def render_error(self, error: ServerError) -> Response:
        return ollama_error(error)


class OldEmbedHandler(EmbedHandler):
    def parse(self, body: Json) -> Embedding:
        fields = validated(OldEmbedFields, body)
        return Embedding([fields.prompt], fields.model, trim=True)

    def encode_reply(self, result: Finished) -> Json:
        return {"embedding": as_numbers(result.rows[0])}


def _shown(event: Event) -> Part | None:
    """Returns text as it comes, and a call once it is whole."""
    if isinstance(event, PartDelta) and not isinstance(event.part, ToolCall):
        return Reasoning(event.text) if isinstance(event.part, Reasoning) else Text(event.text)
    if isinstance(event, PartEnd) and isinstance(event.part, ToolCall):
        return event.part
    return None


def _call(call: ToolCall) -> Json:
    function = {"index": call.number, "name": call.name, "arguments": arguments_of(call.arguments)}
    return {"id": packed_id(call), "function": function}


def _dumped(line: Json) -> bytes:
    return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)
