"""The bytes of one reply, field for field as vLLM 0.32 sends them."""

import time
from typing import Any

import orjson

from benchmarks.standin.script import MODEL

STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n"
)


def json_response(body: object, status: bytes = b"200 OK") -> bytes:
    payload = b"" if body is None else orjson.dumps(body)
    head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(payload)) + payload


def _chunk(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + len(b"data: \n\n"), data)


class Framing:
    def __init__(self, serial: int, chat: bool, prompt_tokens: int, options: dict[str, Any]):
        self._chat = chat
        self._prompt_tokens = prompt_tokens
        self._final_usage = bool(options.get("include_usage"))
        self._continuous_usage = self._final_usage and options.get("continuous_usage_stats")
        self._envelope: dict[str, Any] = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{serial:016x}",
            "object": "chat.completion.chunk" if chat else "text_completion",
            "created": int(time.time()),
            "model": MODEL,
        }

    def whole(self, text: str, tokens: int) -> bytes:
        said = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        choice = {"index": 0, **said, "logprobs": None, "finish_reason": "length"}
        kind = "chat.completion" if self._chat else "text_completion"
        return json_response(
            {**self._envelope, "object": kind, "choices": [choice], "usage": self._usage(tokens)}
        )

    def opening(self, is_last: bool) -> bytes:
        head = STREAM_HEAD + (b"connection: close\r\n\r\n" if is_last else b"\r\n")
        if not self._chat:
            return head
        delta = {"role": "assistant", "content": ""}
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}
        return head + self._event(choice, 0)

    def token(self, piece: str | dict[str, Any], count: int, last: bool) -> bytes:
        delta, reason = (
            ({"content": piece}, "length") if isinstance(piece, str) else (piece, "tool_calls")
        )
        said = {"delta": delta} if self._chat else {"text": piece}
        choice = {"index": 0, **said, "logprobs": None, "finish_reason": reason if last else None}
        if last or not self._chat:
            choice["stop_reason"] = None
        if not self._chat:
            choice["prompt_token_ids"] = None
        choice["token_ids"] = None
        return self._event(choice, count)

    def closing(self, tokens: int) -> bytes:
        end = _chunk(b"[DONE]") + b"0\r\n\r\n"
        if not self._final_usage:
            return end
        usage = {**self._envelope, "choices": [], "usage": self._usage(tokens)}
        return _chunk(orjson.dumps(usage)) + end

    def _event(self, choice: dict[str, Any], tokens: int) -> bytes:
        event = {**self._envelope, "choices": [choice]}
        if self._continuous_usage:
            event["usage"] = self._usage(tokens)
        return _chunk(orjson.dumps(event))

    def _usage(self, tokens: int) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "total_tokens": self._prompt_tokens + tokens,
            "completion_tokens": tokens,
        }
