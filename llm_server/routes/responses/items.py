"""The Responses API's tools and output items, and the events in which an item grows."""

from collections import defaultdict
from typing import Annotated, NamedTuple, NotRequired

from typing_extensions import TypedDict

from llm_server.errors import InvalidRequest
from llm_server.events import Part, Reasoning, Text, ToolCall
from llm_server.generation import Json
from llm_server.generation_options import function_tool
from llm_server.routes.http.fields import needed
from llm_server.sampling import FAIL_FAST
from llm_server.text.chats import arguments_of, packed_id
from llm_server.text.openai_replies import logprob_entries

# A custom tool takes raw text, which a function can take only as an argument.
_RAW_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class PlainTool(TypedDict):
    type: str
    name: NotRequired[str]
    description: NotRequired[str | None]
    parameters: NotRequired[Json | None]
    format: NotRequired[Json | None]
    strict: NotRequired[bool | None]


class ResponseTool(PlainTool):
    tools: NotRequired[Annotated[list[PlainTool], FAIL_FAST]]


class ToolName(NamedTuple):
    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    """Tools that OpenAI itself would run, such as `web_search`, are left out."""

    def __init__(self, tools: list[ResponseTool]) -> None:
        self.functions: list[Json] = []
        self._known: dict[str, ToolName] = {}
        for tool in tools:
            if tool["type"] == "namespace":
                for inner in tool.get("tools", ()):
                    self._add(inner, needed(tool, "name"))
            else:
                self._add(tool, None)

    def find(self, flat: str) -> ToolName:
        return self._known.get(flat) or ToolName(flat)

    def _add(self, tool: PlainTool, namespace: str | None) -> None:
        if is_run_by_openai(tool["type"]):
            return
        if tool["type"] not in ("function", "custom"):
            message = (
                f"This server has no tool of type {tool['type'][:64]}. Offer it as a function."
            )
            raise InvalidRequest(message, code="unsupported_parameter", field="tools")
        known = ToolName(needed(tool, "name"), namespace, tool["type"] == "custom")
        flat, description = flat_name(known.name, namespace), tool.get("description")
        if known.is_custom and (grammar := (tool.get("format") or {}).get("definition")):
            description = f"{description or ''}\n\nThe input must follow this grammar:\n{grammar}"
        parameters = _RAW_INPUT if known.is_custom else tool.get("parameters")
        self.functions.append(function_tool(flat, description, parameters, tool.get("strict")))
        self._known[flat] = known


def is_run_by_openai(kind: str) -> bool:
    """Tells it of a tool or an item. A client loses nothing that it could have run itself."""
    hosted = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp")
    return kind.startswith((*hosted, "tool_search"))


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class Items:
    """The events that it makes lack the `response.` of their type, and their number."""

    def __init__(self, request_id: str, toolbox: Toolbox, wants_summary: bool) -> None:
        """Clients show only summaries, so with `wants_summary` the reasoning stands there too."""
        self.logprobs: dict[int, list[Json]] = defaultdict(list)  # by item
        self._wants_summary = wants_summary
        self._request_id = request_id
        self._toolbox = toolbox

    def item(self, at: int, part: Part, status: str) -> Json:
        head = {"id": self._id(at, part), "status": status}
        is_new = status == "in_progress"
        if isinstance(part, ToolCall):
            return head | self._call(part, is_new)
        content = [] if is_new else [_content(part.text, part)]
        if isinstance(part, Reasoning):
            summary = [_summary(part.text)] if self._wants_summary and not is_new else []
            return head | {"type": "reasoning", "summary": summary, "content": content}
        content = [piece | {"logprobs": self.logprobs[at]} for piece in content]
        return head | {"type": "message", "role": "assistant", "content": content}

    def opening(self, at: int, part: Part) -> list[Json]:
        item = self.item(at, part, "in_progress")
        events = [{"type": "output_item.added", "output_index": at, "item": item}]
        if not isinstance(part, ToolCall):
            events.append(self._about(at, part, "content_part.added", part=_content("", part)))
        return events + self._summarised(at, part, "part.added", part=_summary(""))

    def growing(self, at: int, part: Part, text: str, logprobs: Json | None) -> list[Json]:
        if logprobs and isinstance(part, Text):
            self.logprobs[at] += (entries := logprob_entries(logprobs))
            return [self._about(at, part, "output_text.delta", delta=text) | {"logprobs": entries}]
        if isinstance(part, ToolCall) and self._toolbox.find(part.name).is_custom:
            return []  # its input can be taken out of the arguments only once they are whole
        return [
            self._about(at, part, f"{_subject(part)}.delta", delta=text),
            *self._summarised(at, part, "text.delta", delta=text),
        ]

    def closing(self, at: int, part: Part, status: str) -> list[Json]:
        item, done = self.item(at, part, status), f"{_subject(part)}.done"
        if not isinstance(part, ToolCall):
            events = [
                self._about(at, part, done, text=part.text),
                self._about(at, part, "content_part.done", part=item["content"][0]),
                *self._summarised(at, part, "text.done", text=part.text),
                *self._summarised(at, part, "part.done", part=_summary(part.text)),
            ]
        elif "input" in item:
            events = [
                self._about(at, part, "custom_tool_call_input.delta", delta=item["input"]),
                self._about(at, part, "custom_tool_call_input.done", input=item["input"]),
            ]
        else:
            events = [self._about(at, part, done, name=item["name"], arguments=item["arguments"])]
        return [*events, {"type": "output_item.done", "output_index": at, "item": item}]

    def _summarised(self, at: int, part: Part, kind: str, /, **fields: object) -> list[Json]:
        if not (self._wants_summary and isinstance(part, Reasoning)):
            return []
        head = {"type": f"reasoning_summary_{kind}", "item_id": self._id(at, part)}
        return [head | {"output_index": at, "summary_index": 0, **fields}]

    def _call(self, call: ToolCall, is_new: bool) -> Json:
        known = self._toolbox.find(call.name)
        fields = {"call_id": packed_id(call), "name": known.name}
        fields |= {"namespace": known.namespace} if known.namespace else {}
        if known.is_custom:
            raw = arguments_of(call.arguments).get("input")
            return fields | {
                "type": "custom_tool_call",
                "input": raw if isinstance(raw, str) else call.arguments,
            }
        arguments = call.arguments or ("" if is_new else "{}")
        return fields | {"type": "function_call", "arguments": arguments}

    def _about(self, at: int, part: Part, kind: str, /, **fields: object) -> Json:
        event = {"type": kind, "item_id": self._id(at, part), "output_index": at, **fields}
        if not isinstance(part, ToolCall):
            event["content_index"] = 0
        if kind.startswith("output_text"):
            event["logprobs"] = self.logprobs[at] if kind.endswith("done") else []
        return event

    def _id(self, at: int, part: Part) -> str:
        prefix = {ToolCall: "fc", Reasoning: "rs"}.get(type(part), "msg")
        return f"{prefix}_{self._request_id}{at}"


def _subject(part: Part) -> str:
    if isinstance(part, ToolCall):
        return "function_call_arguments"
    return "reasoning_text" if isinstance(part, Reasoning) else "output_text"


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}


def _content(text: str, part: Part) -> Json:
    if isinstance(part, Reasoning):
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
