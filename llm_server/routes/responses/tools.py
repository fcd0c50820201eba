"""The Responses API's tools, as the plain functions that engines know, and their calls back."""

from typing import Annotated, NamedTuple, NotRequired

from typing_extensions import TypedDict

from llm_server.generation import Json
from llm_server.generation_options import function_tool
from llm_server.routes.http.fields import needed
from llm_server.sampling import FAIL_FAST

# A custom tool takes raw text, which a function can take only as an argument.
_RAW_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class PlainTool(TypedDict):
    type: str
    name: NotRequired[str]
    description: NotRequired[str | None]
    parameters: NotRequired[Json | None]
    format: NotRequired[Json | None]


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
        if tool["type"] not in ("function", "custom"):
            return
        known = ToolName(needed(tool, "name"), namespace, tool["type"] == "custom")
        flat, description = flat_name(known.name, namespace), tool.get("description")
        if known.is_custom and (grammar := (tool.get("format") or {}).get("definition")):
            description = f"{description or ''}\n\nThe input must follow this grammar:\n{grammar}"
        parameters = _RAW_INPUT if known.is_custom else tool.get("parameters")
        self.functions.append(function_tool(flat, description, parameters))
        self._known[flat] = known


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name
