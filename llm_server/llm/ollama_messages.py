"""A chat in Ollama's own shape."""

import re
from collections.abc import Iterator

import orjson

from llm_server.generation import Delta, Json
from llm_server.generation_options import function_of
from llm_server.messages import ContentPart, Message, content_text, media_in
from llm_server.text.chats import arguments_of
from llm_server.wire.failures import EngineRefusal

_REFERENCE = re.compile(rb'"#/(?:\$defs|definitions)/')


def native_messages(messages: list[Message]) -> list[Json]:
    names: dict[object, object] = {}  # of the tools that were called, by the call's id
    native = []
    for message in messages:
        fields: Json = {"role": message["role"], "content": content_text(message)}
        fields["images"] = [_image(part) for part in media_in([message])]
        fields["thinking"] = message.get("reasoning_content")
        fields["tool_calls"] = [_call(call) for call in message.get("tool_calls") or ()]
        names |= {call["id"]: call["function"]["name"] for call in fields["tool_calls"]}
        if call_id := message.get("tool_call_id"):
            fields["tool_call_id"] = call_id
            fields["tool_name"] = names.get(call_id) or message.get("name")
        native.append({name: value for name, value in fields.items() if value or name == "content"})
    return native


def call_schema(tools: list[Json]) -> Json:
    """Ollama cannot be told to call a tool, but can be held to the JSON of a call."""
    forms: list[Json] = []
    definitions: Json = {}
    for number, function in enumerate(map(function_of, tools)):
        # References start at the schema's root, so each tool's definitions go there, renamed.
        text = orjson.dumps(function.get("parameters") or {"type": "object"})
        arguments = orjson.loads(_REFERENCE.sub(b'"#/$defs/t%d-' % number, text))
        for section in ("$defs", "definitions"):
            own = arguments.pop(section, {})
            definitions |= {f"t{number}-{name}": schema for name, schema in own.items()}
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


def _image(part: ContentPart) -> str:
    url = link["url"] if (link := part.get("image_url")) else ""
    if not url.startswith("data:"):
        raise EngineRefusal("This model's engine takes no media but images, as data: URLs.")
    return str(url.partition(",")[2])


def _call(call: Json) -> Json:
    """Ollama wants arguments as an object. Broken ones, which a model may write, are left out."""
    arguments = function_of(call).get("arguments")
    if not isinstance(arguments, dict):
        arguments = arguments_of(str(arguments))
    name = str(function_of(call).get("name", ""))
    return {"id": str(call.get("id", "")), "function": {"name": name, "arguments": arguments}}
