"""One way to chat in every dialect that has chats.

Its readers are strict: each stream that a test reads is held to what the real clients need.
"""

import contextlib
import http.client
import json
import socket
from dataclasses import dataclass, field

from tests.support.clients import caller_headers
from tests.support.ports import HOST

PATHS = {"anthropic": "/v1/messages", "responses": "/v1/responses", "ollama": "/api/chat"}
DIALECTS = tuple(PATHS)  # those that are translated
PATHS["chat"] = "/v1/chat/completions"
WAYS = (*DIALECTS, *(f"{dialect}-stream" for dialect in DIALECTS))
STREAMS = WAYS[len(DIALECTS) :]

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIMETABLE = {"name": "timetable", "description": "Look up sailings.", "parameters": SCHEMA}
TOOLS = {
    "anthropic": [
        {"name": "timetable", "description": "Look up sailings.", "input_schema": SCHEMA}
    ],
    "responses": [{"type": "function", **TIMETABLE}],
    "ollama": [{"type": "function", "function": TIMETABLE}],
    "chat": [{"type": "function", "function": TIMETABLE}],
}


def dialect_of(way):
    return way.removesuffix("-stream")


def user(content):
    return {"role": "user", "content": content}


def call_piece(index, arguments, name=None):
    """For `Engine.reply`. The piece with the name opens the call."""
    opening = {"id": f"call_{index}", "type": "function"} if name else {}
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return {"tool_calls": [{"index": index, **opening, "function": function}]}


@dataclass
class Answer:
    status: int = 0
    headers: object = field(default=None, repr=False)
    events: list = field(default_factory=list, repr=False)  # every JSON body, event or line
    turn: list = field(default_factory=list)  # the reply, as a client puts it in its history
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # (id, name, arguments)
    ending: str | None = None  # in the dialect's own word
    usage: tuple | None = None  # (prompt, reply)
    error: str | None = None
    whole: dict | None = field(default=None, repr=False)  # the reply, as if it were not streamed


def ask(server, way, messages="Hello", **options):
    return start(server, way, messages, **options).finish()


def start(server, way, messages="Hello", *, max_tokens=20, stop=None, system=None, **fields):
    """Keywords are fields of the body, but for `key`, `ip`, `headers` and `timeout`."""
    dialect, timeout = dialect_of(way), fields.pop("timeout", 60)
    headers = caller_headers(*(fields.pop(name, None) for name in ("ip", "key", "headers")))
    messages = [user(messages)] if isinstance(messages, str) else messages
    if dialect == "anthropic":
        body = {"messages": messages, "system": system, "stop_sequences": stop}
        body["max_tokens"] = max_tokens
    elif dialect == "responses":
        body = {"input": messages, "instructions": system, "stop": stop}
        body["max_output_tokens"] = max_tokens
    elif dialect == "chat":
        body = {"messages": messages, "max_tokens": max_tokens, "stop": stop}
        body["stream_options"] = {"include_usage": True}
    else:
        opening = [{"role": "system", "content": system}] if system else []
        options = {"num_predict": max_tokens, "stop": stop} | fields.pop("options", {})
        body = {"messages": opening + messages, "options": options}
    body |= {"stream": way != dialect} | fields
    return Exchange(server, dialect, PATHS[dialect], body, headers, timeout)


class Exchange:
    """A request in flight. It reads only when asked to."""

    def __init__(self, server, dialect, path, body, headers=None, timeout=60):
        self._dialect = dialect
        self._connection = http.client.HTTPConnection(HOST, server.port, timeout=timeout)
        self._connection.request("POST", path, json.dumps(body).encode(), headers or {})
        self._socket = self._connection.sock
        self._events = self._receive()
        self.answer = Answer()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.drop()

    def read(self):
        self.answer.events.append(next(self._events))
        return self.answer.events[-1]

    def finish(self):
        answer = self.answer
        with self:
            answer.events.extend(self._events)
        is_stream = answer.headers.get_content_type() != "application/json"
        join, read = _READERS[self._dialect]
        whole = answer.whole = join(answer.events) if is_stream else answer.events[0]
        if problem := whole.get("error"):
            answer.error = problem if isinstance(problem, str) else problem["message"]
        if answer.status == 200:
            read(whole, answer)
        return answer

    def drop(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._events.close()
        self._connection.close()

    def _receive(self):
        with self._connection.getresponse() as response:
            self.answer.status, self.answer.headers = response.status, response.headers
            kind = response.headers.get_content_type()
            if kind == "application/json":
                yield json.loads(response.read())
            elif self._dialect == "chat":
                data = (line[6:] for line in response if line.startswith(b"data: "))
                yield from (json.loads(text) for text in data if text.startswith(b"{"))
            else:
                yield from {"text/event-stream": _events, "application/x-ndjson": _lines}[kind](
                    response
                )


def _events(response):
    pending = b""
    while data := response.read1():
        *blocks, pending = (pending + data).split(b"\n\n")
        for block in blocks:
            name, content = block.decode().split("\n")
            event = json.loads(content.removeprefix("data: "))
            assert name == f"event: {event['type']}", "Anthropic's SDK drops unnamed events."
            yield event
    assert not pending


def _lines(response):
    pending = b""
    while data := response.read1():  # it never reads past the end of an HTTP chunk
        assert b"\n" not in data[:-1], "SillyTavern loses the rest after two lines in a chunk."
        pending += data
        if pending.endswith(b"\n"):
            yield json.loads(pending)
            pending = b""
    assert not pending


def _join_anthropic(events):
    first, *rest = json.loads(json.dumps([it for it in events if it["type"] != "ping"]))
    message, block = first["message"], None
    assert (first["type"], message["content"]) == ("message_start", [])
    assert rest[-1]["type"] in ("message_stop", "error")
    for event in rest:
        kind = event["type"]
        if kind == "content_block_start":
            assert block is None, "Blocks come in turn."
            message["content"].append(block := event["content_block"])
        if kind.startswith("content_block"):
            assert event["index"] == len(message["content"]) - 1
        if kind == "content_block_delta":
            ((name, text),) = [it for it in event["delta"].items() if it[0] != "type"]
            block[name] = block.get(name, "") + text
        elif kind == "content_block_stop":
            with contextlib.suppress(KeyError, json.JSONDecodeError):  # none, or cut short
                block["input"] = json.loads(block.pop("partial_json"))
            block = None
        elif kind == "message_delta":
            assert block is None
            message |= event["delta"] | {"usage": event["usage"]}
        elif kind == "error":
            message["error"] = event["error"]
    return message


def _read_anthropic(message, answer):
    blocks, usage = message["content"], message["usage"]
    answer.turn = [{"role": "assistant", "content": blocks}]
    answer.text = "".join(it.get("text", "") for it in blocks)
    answer.reasoning = "".join(it.get("thinking", "") for it in blocks)
    answer.calls = [(it["id"], it["name"], it["input"]) for it in blocks if "input" in it]
    answer.ending = message["stop_reason"]
    answer.usage = usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]


def _join_responses(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    done, item, grown = [], None, ""
    for event in events:
        kind = event["type"]
        if kind == "response.output_item.added":
            assert item is None, "Items come in turn."
            item, grown = event["item"], ""
        if "output_index" in event:
            assert (event["output_index"], event.get("item_id", item["id"])) == (
                len(done),
                item["id"],
            )
        if kind.endswith(".delta") and "summary" not in kind:
            grown += event["delta"]
        elif kind == "response.output_item.done":
            assert _substance(event["item"]) == (grown or "{}")
            done.append(event["item"])
            item = None
    response = events[-1]["response"]
    assert events[-1]["type"] == f"response.{response['status']}"
    assert response["output"] == done or response["status"] == "failed"
    return response


def _substance(item):
    return (
        item["content"][0]["text"]
        if "content" in item
        else item.get("arguments", item.get("input"))
    )


def _read_responses(response, answer):
    def of_type(kind):
        return [item for item in response["output"] if item["type"] == kind]

    answer.turn = response["output"]
    answer.text = "".join(map(_substance, of_type("message")))
    answer.reasoning = "".join(map(_substance, of_type("reasoning")))
    whole_calls = (it for it in of_type("function_call") if it["status"] == "completed")
    answer.calls = [(it["call_id"], it["name"], json.loads(it["arguments"])) for it in whole_calls]
    answer.ending = response["status"]
    if usage := response["usage"]:
        answer.usage = usage["input_tokens"], usage["output_tokens"]
        assert usage["total_tokens"] == sum(answer.usage)


def _join_ollama(lines):
    *earlier, last = lines
    assert {line["done"] for line in earlier} <= {False}
    assert "error" in last or last["done"]
    message = {"role": "assistant", "content": ""}
    for line in earlier if "error" in last else lines:
        part = line["message"] if "message" in line else _as_message(line)
        assert part["role"] == "assistant"
        for name in ("content", "thinking", "tool_calls"):
            if name in part:
                message[name] = message[name] + part[name] if name in message else part[name]
    return last | {"message": message}


def _as_message(line):
    return {"role": "assistant", "content": line["response"], "thinking": line.get("thinking", "")}


def _read_ollama(whole, answer):
    message = whole.get("message") or _as_message(whole)
    answer.turn, answer.text = [message], message["content"]
    answer.reasoning = message.get("thinking", "")
    answer.calls = [
        (it["id"], it["function"]["name"], it["function"]["arguments"])
        for it in message.get("tool_calls", ())
    ]
    if whole.get("done"):
        answer.ending = whole["done_reason"]
        answer.usage = whole["prompt_eval_count"], whole["eval_count"]


def _join_chat(chunks):
    message, whole = {"role": "assistant", "content": ""}, {"choices": [{"finish_reason": None}]}
    for chunk in chunks:
        whole |= {name: chunk[name] for name in ("usage", "error") if chunk.get(name)}
        for choice in chunk.get("choices", ()):
            whole["choices"][0]["finish_reason"] = choice["finish_reason"]
            for name, more in choice["delta"].items():
                if name != "role":
                    message[name] = message[name] + more if name in message else more
    whole["choices"][0]["message"] = message
    return whole


def _read_chat(whole, answer):
    message = whole["choices"][0]["message"]
    answer.turn, answer.text = [message], message["content"] or ""
    answer.reasoning = message.get("reasoning", "")
    assert message.get("reasoning_content", "") == answer.reasoning, "Clients know either name."
    answer.calls = [
        (call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in message.get("tool_calls", ())
    ]
    answer.ending = whole["choices"][0]["finish_reason"]
    if usage := whole.get("usage"):
        answer.usage = usage["prompt_tokens"], usage["completion_tokens"]


_READERS = {
    "chat": (_join_chat, _read_chat),
    "anthropic": (_join_anthropic, _read_anthropic),
    "responses": (_join_responses, _read_responses),
    "ollama": (_join_ollama, _read_ollama),
}
