"""A chat in Ollama's own shape."""

import contextlib
from collections.abc import Iterator

import orjson

from llm_server.generation import Delta, Json, message_text
from llm_server.text.chats import arguments_of
from llm_server.wire.failures import EngineRefusal


def native_messages(messages: list[Json]) -> list[Json]:
    names: dict[object, object] = {}  # of the tools that were called, by the call's id
    native = []
    for message in messages:
        fields = {
            "role": message["role"],
            "content": message_text({"content": message.get("content")}),
        }
        if isinstance(parts := message.get("content"), list):
            fields["images"] = [_image(part) for part in parts if part["type"] != "text"]
        fields["thinking"] = message.get("reasoning") or message.get("reasoning_content")
        fields["tool_calls"] = [_call(call) for call in message.get("tool_calls") or ()]
        names |= {call["id"]: call["function"]["name"] for call in fields["tool_calls"]}
        if call_id := message.get("tool_call_id"):
            fields |= {
                "tool_call_id": call_id,
                "tool_name": names.get(call_id) or message.get("name"),
            }
        native.append({name: it for name, it in fields.items() if it or name == "content"})
    return native


def offered_tools(options: Json) -> list[Json]:
    """For an engine that cannot be made to call a certain tool: that is the only one offered."""
    tools, choice = options.get("tools", []), options.get("tool_choice")
    if choice == "none":
        return []
    demanded = _function(choice).get("name")
    return [tool for tool in tools if demanded in (None, _function(tool).get("name"))]


def call_schema(tools: list[Json]) -> Json:
    """Ollama cannot be told to call a tool, but can be held to the JSON of a call."""
    forms: list[Json] = []
    definitions: Json = {}
    for function in map(_function, tools):
        arguments = function.get("parameters") or {"type": "object"}
        definitions |= arguments.get("$defs", {})  # references start at the schema's root
        fields = {"name": {"const": function.get("name")}, "arguments": arguments}
        forms.append({"type": "object", "properties": fields, "required": list(fields)})
    return {"anyOf": forms} | ({"$defs": definitions} if definitions else {})


def as_call(deltas: Iterator[Delta]) -> Iterator[Delta]:
    """Turns a reply that was held to `call_schema` into the call that it spells."""
    texts = []
    for delta in deltas:
        texts.append(delta.text)
        delta.text = "".join(texts) if delta.finish_reason else ""
        if "name" in (call := arguments_of(delta.text)):
            delta.extra = (delta.extra or {}) | {"tool_calls": [{"function": call}]}
            delta.text, delta.finish_reason = "", "tool_calls"
        yield delta


def _function(holder: object) -> Json:
    function = holder.get("function") if isinstance(holder, dict) else None
    return function if isinstance(function, dict) else {}


def _image(part: Json) -> str:
    url = part["image_url"]["url"] if part["type"] == "image_url" else ""
    if not url.startswith("data:"):
        raise EngineRefusal("This model's engine takes no media but images, as data: URLs.")
    return str(url.partition(",")[2])


def _call(call: Json) -> Json:
    """It wants arguments as an object. Broken ones, which a model may have made, are left out."""
    arguments = _function(call).get("arguments")
    if isinstance(arguments, str):
        with contextlib.suppress(orjson.JSONDecodeError):
            arguments = orjson.loads(arguments)
    arguments = arguments if isinstance(arguments, dict) else {}
    name = str(_function(call).get("name", ""))
    return {"id": str(call.get("id", "")), "function": {"name": name, "arguments": arguments}}
