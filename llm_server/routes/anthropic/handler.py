"""`/v1/messages`."""

from flask import Response

from llm_server.errors import ContextTooLong, ServerError
from llm_server.events import (
    Choice,
    Content,
    Failed,
    Finished,
    KeepAlive,
    Part,
    PartDelta,
    PartEnd,
    PartStart,
    Reasoning,
    ToolCall,
    Usage,
)
from llm_server.generation import Generation, Json
from llm_server.routes.anthropic.fields import MessageFields
from llm_server.routes.http.body import validated
from llm_server.routes.http.context import error_response, with_retry_advice
from llm_server.routes.http.sse import ServerSentEvents, named_event
from llm_server.routes.request_handler import RequestHandler
from llm_server.text.chats import arguments_of, packed_id
from llm_server.text.fitting import estimate_tokens

_SIGNATURE = "bGxtLXNlcnZlcg=="  # clients send thinking back only if it has one; we check none


_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_MAX_OBEYED_WAIT = 60  # Claude Code gives up at once if it is told to wait longer


def error_event(error: ServerError) -> Json:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    problem = {"type": kind, "message": str(error), "details": {"error_code": error.code}}
    return {"type": "error", "error": problem}


def anthropic_error(error: ServerError) -> Response:
    response = error_response(error, error_event(error))
    if (error.retry_after or 0) > _MAX_OBEYED_WAIT:
        response.headers["Retry-After"] = str(_MAX_OBEYED_WAIT)
    return with_retry_advice(response, error)


class MessagesHandler(ServerSentEvents, RequestHandler):
    api = "anthropic"
    ignores_unknown_model = True
    _estimate = 0  # of the prompt's tokens
    _has_started = False

    def parse(self, body: Json) -> Generation:
        fields = validated(MessageFields, body)
        self.streaming = fields.stream
        generation = fields.generation(self.settings)
        self._estimate = estimate_tokens(generation)
        return generation

    def encode_reply(self, result: Finished) -> Json:
        choice = result.choices[0]
        blocks = [_block(part, _SIGNATURE) for part in choice.parts]
        return self._message(result.usage) | {"content": blocks, **_ending(choice)}

    def render_error(self, error: ServerError) -> Response:
        return anthropic_error(self._reworded(error))

    def encode_keep_alive(self, event: KeepAlive) -> bytes:
        return self._start() + named_event({"type": "ping"})

    def encode(self, event: Content) -> bytes:
        return self._start() + b"".join(map(named_event, self._events(event)))

    def _start(self) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        message = self._message(Usage(self._estimate, 0))
        return named_event({"type": "message_start", "message": message})

    def _events(self, event: Content) -> list[Json]:
        match event:
            case PartDelta(at, part, text):
                return [_delta(at, _change(part, text))]
            case PartStart(at, part):
                return [{"type": "content_block_start", "index": at, "content_block": _block(part)}]
            case PartEnd(at, part):
                signed = [_delta(at, {"type": "signature_delta", "signature": _SIGNATURE})]
                stop = {"type": "content_block_stop", "index": at}
                return [*signed, stop] if isinstance(part, Reasoning) else [stop]
            case Finished(choices, usage):
                ending = {"delta": _ending(choices[0]), "usage": _usage(usage)}
                return [{"type": "message_delta", **ending}, {"type": "message_stop"}]
            case Failed(error):
                return [error_event(self._reworded(error))]
        return []

    def _message(self, usage: Usage) -> Json:
        return {
            "id": f"msg_{self.job.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _reworded(self, error: ServerError) -> ServerError:
        """Claude Code compacts its conversation only on these exact words."""
        if not isinstance(error, ContextTooLong):
            return error
        model = self.services.cluster.models.get(self.job.model)
        context = error.context or (model and model.context_size) or self._estimate * 3 // 4
        tokens = max(error.tokens or self._estimate, context + 1)
        return ContextTooLong(f"prompt is too long: {tokens} tokens > {context} maximum")


def _block(part: Part, signature: str = "") -> Json:
    if isinstance(part, ToolCall):
        arguments = arguments_of(part.arguments)
        return {"type": "tool_use", "id": packed_id(part), "name": part.name, "input": arguments}
    if isinstance(part, Reasoning):
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    return {"type": "text", "text": part.text}


def _delta(at: int, change: Json) -> Json:
    return {"type": "content_block_delta", "index": at, "delta": change}


def _change(part: Part, text: str) -> Json:
    if isinstance(part, ToolCall):
        return {"type": "input_json_delta", "partial_json": text}
    if isinstance(part, Reasoning):
        return {"type": "thinking_delta", "thinking": text}
    return {"type": "text_delta", "text": text}


def _ending(choice: Choice) -> Json:
    """Clients run calls only at `tool_use`, and every call that they have been given is whole."""
    if any(isinstance(part, ToolCall) for part in choice.parts):
        return {"stop_reason": "tool_use", "stop_sequence": None}
    if choice.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_string}
    reasons = {"length": "max_tokens", "content_filter": "refusal"}
    return {"stop_reason": reasons.get(choice.reason, "end_turn"), "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input - usage.cached,  # here the two add up
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output,
    }
