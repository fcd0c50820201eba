"""`/v1/responses`."""

import time
from itertools import count

from flask import Response

from llm_server.errors import ServerError
from llm_server.events import (
    Content,
    Failed,
    Finished,
    KeepAlive,
    PartDelta,
    PartEnd,
    PartStart,
    Text,
    ToolCall,
    Usage,
)
from llm_server.generation import Generation, Json
from llm_server.resources.byte_budget import measure
from llm_server.routes.http.body import validated
from llm_server.routes.http.context import error_body
from llm_server.routes.http.sse import ServerSentEvents, named_event
from llm_server.routes.openai.handler import openai_error
from llm_server.routes.request_handler import RequestHandler
from llm_server.routes.responses.fields import ResponseFields
from llm_server.routes.responses.items import Items
from llm_server.text.openai_replies import logprob_entries

_CUT_BY = {"length": "max_output_tokens", "content_filter": "content_filter"}
# The request's fields that a response repeats, with their values where it names none.
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
    "temperature": 1,
    "top_p": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
_FIXED: Json = {
    "object": "response",
    "background": False,
    "store": False,
    "service_tier": "default",
    "top_logprobs": 0,
    **dict.fromkeys(("previous_response_id", "max_tool_calls", "safety_identifier")),
    **dict.fromkeys(("prompt_cache_key", "completed_at", "error", "incomplete_details", "usage")),
}


class ResponsesHandler(ServerSentEvents, RequestHandler):
    api = "openai-responses"
    ignores_unknown_model = True
    _has_started = False
    _ended: PartEnd | None = None  # held back, since the last part's status comes with the end

    def parse(self, body: Json) -> Generation:
        fields = validated(ResponseFields, body)
        self.streaming = fields.stream
        self._items = Items(
            self.job.id, fields.toolbox, fields.reasoning.summary not in (None, "none")
        )
        self._repeated = {name: body.get(name, usual) for name, usual in _REPEATED.items()}
        self.kept_bytes = measure(self._repeated, self.reservation.yield_to_loop)[0]
        self._numbers = count()
        return fields.generation(self.settings)

    def encode_reply(self, result: Finished) -> Json:
        choice = result.choices[0]
        cut_by = _CUT_BY.get(choice.reason)
        status, last = "incomplete" if cut_by else "completed", len(choice.parts) - 1
        if choice.parts and isinstance(choice.parts[last], ToolCall):
            last = -1  # A call is whole, or is not there.
        texts = [at for at, part in enumerate(choice.parts) if isinstance(part, Text)]
        if texts and choice.logprobs and not self.streaming:
            self._items.logprobs[texts[0]] = logprob_entries(choice.logprobs)
        return self._response(status) | {
            "completed_at": None if cut_by else int(time.time()),
            "incomplete_details": cut_by and {"reason": cut_by},
            "output": [
                self._items.item(at, part, status if at == last else "completed")
                for at, part in enumerate(choice.parts)
            ],
            "usage": _usage(result.usage),
        }

    def render_error(self, error: ServerError) -> Response:
        return openai_error(error)

    def encode_keep_alive(self, event: KeepAlive) -> bytes:
        """A comment would not reset Codex's idle timer."""
        return self._start() or self._in_progress("in_progress", _REPEATED)

    def encode(self, event: Content) -> bytes:
        start = self._start()
        if isinstance(event, Failed):
            return start + self._failure(event.error)
        return start + b"".join(map(self._numbered, self._events(event)))

    def _events(self, event: Content) -> list[Json]:
        match event:
            case PartDelta(at, part, text):
                return self._items.growing(at, part, text, event.logprobs)
            case PartStart(at, part):
                return self._closing("completed") + self._items.opening(at, part)
            case PartEnd(at, ToolCall() as call):  # Codex runs a call as soon as it is done.
                return self._items.closing(at, call, "completed")
            case PartEnd():
                self._ended = event
            case Finished():
                response = self.encode_reply(event)
                status = response["status"]
                return [*self._closing(status), {"type": status, "response": response}]
        return []

    def _closing(self, status: str) -> list[Json]:
        ended, self._ended = self._ended, None
        return self._items.closing(ended.at, ended.part, status) if ended else []

    def _start(self) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        created = self._in_progress("created", self._repeated)
        return created + self._in_progress("in_progress", self._repeated)

    def _in_progress(self, kind: str, repeated: Json) -> bytes:
        return self._numbered({"type": kind, "response": self._response("in_progress") | repeated})

    def _failure(self, error: ServerError) -> bytes:
        """The SDK raises only at the first of these, and Codex shows only the second."""
        problem = error_body(error)["error"]
        number = next(self._numbers)
        plain = problem | {"type": "error", "error": problem, "sequence_number": number}
        told = {"error": {"code": error.code, "message": str(error)}}
        failed = {"type": "failed", "response": self._response("failed") | told}
        return named_event(plain) + self._numbered(failed)

    def _numbered(self, event: Json) -> bytes:
        event["type"], event["sequence_number"] = f"response.{event['type']}", next(self._numbers)
        return named_event(event)

    def _response(self, status: str) -> Json:
        own = {"id": f"resp_{self.job.id}", "created_at": int(self.job.received), "status": status}
        return own | {"model": self.model_name, "output": []} | _FIXED | self._repeated


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.input + usage.output,
    }
