"""A reply's parts as the Responses API's output items, and the events in which each grows."""

from llm_server.events import Part, Reasoning, ToolCall
from llm_server.generation import Json
from llm_server.routes.responses.tools import Toolbox
from llm_server.text.chats import arguments_of


class Items:
    """The events that it makes lack the `response.` of their type, and their number."""

    def __init__(self, request_id: str, toolbox: Toolbox) -> None:
        self._request_id = request_id
        self._toolbox = toolbox

    def item(self, at: int, part: Part, status: str) -> Json:
        head = {"id": self._id(at, part), "status": status}
        is_new = status == "in_progress"
        if isinstance(part, ToolCall):
            return head | self._call(part, is_new)
        content = [] if is_new else [_content(part.text, part)]
        if isinstance(part, Reasoning):
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}

    def opening(self, at: int, part: Part) -> list[Json]:
        item = self.item(at, part, "in_progress")
        events = [{"type": "output_item.added", "output_index": at, "item": item}]
        if not isinstance(part, ToolCall):
            events.append(self._about(at, part, "content_part.added", part=_content("", part)))
        return events

    def growing(self, at: int, part: Part, text: str) -> list[Json]:
        if isinstance(part, ToolCall) and self._toolbox.find(part.name).is_custom:
            return []  # its input can be taken out of the arguments only once they are whole
        return [self._about(at, part, f"{_subject(part)}.delta", delta=text)]

    def closing(self, at: int, part: Part, status: str) -> list[Json]:
        item, done = self.item(at, part, status), f"{_subject(part)}.done"
        if not isinstance(part, ToolCall):
            events = [
                self._about(at, part, done, text=part.text),
                self._about(at, part, "content_part.done", part=item["content"][0]),
            ]
        elif "input" in item:
            events = [
                self._about(at, part, "custom_tool_call_input.delta", delta=item["input"]),
                self._about(at, part, "custom_tool_call_input.done", input=item["input"]),
            ]
        else:
            events = [self._about(at, part, done, name=item["name"], arguments=item["arguments"])]
        return [*events, {"type": "output_item.done", "output_index": at, "item": item}]

    def _call(self, call: ToolCall, is_new: bool) -> Json:
        known = self._toolbox.find(call.name)
        fields = {"call_id": call.id, "name": known.name}
        fields |= {"namespace": known.namespace} if known.namespace else {}
        if known.is_custom:
            raw = arguments_of(call.arguments).get("input")
            return fields | {
                "type": "custom_tool_call",
                "input": raw if isinstance(raw, str) else call.arguments,
            }
        return fields | {
            "type": "function_call",
            "arguments": call.arguments or ("" if is_new else "{}"),
        }

    def _about(self, at: int, part: Part, kind: str, /, **fields: object) -> Json:
        event = {"type": kind, "item_id": self._id(at, part), "output_index": at, **fields}
        if not isinstance(part, ToolCall):
            event["content_index"] = 0
        if kind.startswith("output_text"):
            event["logprobs"] = []
        return event

    def _id(self, at: int, part: Part) -> str:
        prefix = (
            "fc" if isinstance(part, ToolCall) else "rs" if isinstance(part, Reasoning) else "msg"
        )
        return f"{prefix}_{self._request_id}{at}"


def _subject(part: Part) -> str:
    if isinstance(part, ToolCall):
        return "function_call_arguments"
    return "reasoning_text" if isinstance(part, Reasoning) else "output_text"


def _content(text: str, part: Part) -> Json:
    if isinstance(part, Reasoning):
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
