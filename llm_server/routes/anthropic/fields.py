"""A request to Anthropic's Messages API, and the Generation that it stands for."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, NotRequired

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest
from llm_server.generation import Generation, Json
from llm_server.generation_options import JsonOutput, Tools, function_tool
from llm_server.messages import left_out
from llm_server.routes.http.fields import GenerationFields, Stops, at_most, fill, needed
from llm_server.sampling import FAIL_FAST, named
from llm_server.text.chats import Chat, Content, Image
from llm_server.text.openai_options import ReasoningFields

# Claude Code's first system block. It changes all the time, so no prefix would stay cached.
_BILLING = "x-anthropic-billing-header:"
_RUN_BY_ANTHROPIC = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_")
_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_EDITOR_FIELDS = {
    "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert"]},
    **dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), _TEXT),
    "insert_line": _NUMBER,
    "view_range": {"type": "array", "items": _NUMBER},
}
# Clients run these, but send no schema, since Anthropic's models know them.
BUILT_IN_TOOLS: dict[str, tuple[str | None, Json | None]] = {
    "bash": (
        "Run a command in a bash shell that keeps its state.",
        {"type": "object", "properties": {"command": _TEXT, "restart": {"type": "boolean"}}},
    ),
    "text_editor": (
        "View a file or folder, create a file, replace old_str with new_str, or insert text.",
        {"type": "object", "properties": _EDITOR_FIELDS, "required": ["command", "path"]},
    ),
}


class Source(TypedDict):
    type: str
    media_type: NotRequired[str]
    data: NotRequired[str]
    url: NotRequired[str]


class Shown(TypedDict):
    """A block that a tool's result may hold too. Those of unknown types are left out."""

    type: str
    text: NotRequired[str]
    source: NotRequired[Source | str]
    title: NotRequired[str | None]
    tool_name: NotRequired[str]
    content: NotRequired["str | Annotated[list[Shown], FAIL_FAST] | Json | None"]


class Block(Shown):
    thinking: NotRequired[str]
    id: NotRequired[str]
    name: NotRequired[str]
    input: NotRequired[Json]
    tool_use_id: NotRequired[str]
    is_error: NotRequired[bool | None]


class Turn(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], FAIL_FAST]


class AnthropicTool(TypedDict):
    type: NotRequired[str | None]
    name: NotRequired[str]
    strict: NotRequired[bool | None]
    description: NotRequired[str | None]
    input_schema: NotRequired[Json]


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Format(BaseModel):
    json_schema: Json = Field(alias="schema")


class OutputConfig(BaseModel):
    format: Format | None = None
    effort: str | None = None


class Typed(BaseModel):
    type: str


class MessageFields(GenerationFields):
    messages: Annotated[list[Turn], Field(min_length=1), FAIL_FAST]
    system: str | Annotated[list[Shown], FAIL_FAST] = ""
    stream: bool = False
    stop_sequence: Stops | None = named("stop_sequences", "stop_sequence")
    tools: Annotated[list[AnthropicTool], FAIL_FAST] = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ReasoningFields = ReasoningFields.model_validate({})
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # its name while it was in beta
    thread: Typed | None = None

    def generation(self, settings: Settings) -> Generation:
        at_most(settings.max_messages, len(self.messages), "messages", "messages")
        if self.thread and self.thread.type == "continue":  # at this code the SDK sends it all
            message = "This server keeps no threads. Send the whole conversation."
            raise InvalidRequest(message, code="thread_unsupported_request", field="thread")
        generation = super().generation(settings)
        generation.trim, generation.names_stop = settings.openai_silent_trim, True
        generation.options.tools = self._tools()
        generation.options.thinking = self.thinking.thinking(self.output_config.effort)
        if wanted := self.output_config.format or self.output_format:
            generation.options.output = JsonOutput(wanted.json_schema)
        chat = Chat()
        chat.system(_without_billing(_content(self.system, settings)))
        for turn in self.messages:
            _add(turn, chat, settings)
        fill(generation, chat, "messages")
        return generation

    def _tools(self) -> Tools:
        tools = [function for tool in self.tools if (function := _function(tool))]
        choice = self.tool_choice
        parallel = not choice.disable_parallel_tool_use
        if choice.type == "auto" or choice.type == "none":
            return Tools(tools, choice.type, None, parallel)
        return Tools(tools, "required", choice.name if choice.type == "tool" else None, parallel)


def _add(turn: Turn, chat: Chat, settings: Settings) -> None:
    content = turn["content"]
    blocks = [] if isinstance(content, str) else content
    shown = _content(content, settings)
    if turn["role"] == "system":
        chat.system(_without_billing(shown))
    elif turn["role"] == "assistant":
        chat.reasoning("".join([block.get("thinking", "") for block in blocks]))
        chat.assistant("".join([part for part in shown if isinstance(part, str)]))
        for use in (block for block in blocks if block["type"] == "tool_use"):
            chat.call(needed(use, "id"), needed(use, "name"), use.get("input", {}))
    else:
        results = [block for block in blocks if block["type"] == "tool_result"]
        for result in results:
            given = result.get("content") or ("Error" if result.get("is_error") else "")
            output = _content([] if isinstance(given, dict) else given, settings, is_result=True)
            chat.result(needed(result, "tool_use_id"), output)
        if shown or not results:
            chat.user(shown)


def _function(tool: AnthropicTool) -> Json | None:
    """Returns None for a tool that Anthropic itself would run."""
    kind = re.sub(r"_\d+$", "", tool.get("type") or "custom")
    description, schema = BUILT_IN_TOOLS.get(kind) or (
        tool.get("description"),
        tool.get("input_schema"),
    )
    if schema is not None:
        return function_tool(needed(tool, "name"), description, schema, tool.get("strict"))
    if kind.startswith(_RUN_BY_ANTHROPIC):
        return None
    message = f"The tool {tool.get('name', kind)[:64]} needs an input_schema on this server."
    raise InvalidRequest(message, code="unsupported_parameter", field="tools")


def _content(blocks: str | Sequence[Shown], settings: Settings, is_result: bool = False) -> Content:
    if isinstance(blocks, str):
        return [blocks]
    content: Content = []
    for block in blocks:
        match block["type"]:
            case "text":
                content.append(needed(block, "text"))
            case "image" | "document":
                content.append(_medium(block, settings, is_result))
            case "search_result" if isinstance(found := block.get("content"), list):
                content.append(f"{block.get('title') or ''} ({block.get('source')})".lstrip())
                content += _content(found, settings, is_result)
            case "tool_reference":
                content.append(f"The tool {needed(block, 'tool_name')} is available.")
    return content


def _medium(block: Shown, settings: Settings, is_result: bool) -> str | Image:
    if not isinstance(source := block.get("source"), dict):
        raise InvalidRequest(f"A block of type {block['type']} needs a source.", field="messages")
    match block["type"], source["type"]:
        case "image", "base64":
            return Image(f"data:{needed(source, 'media_type')};base64,{needed(source, 'data')}")
        case "image", "url":
            return Image.checked(needed(source, "url"), settings.allowed_media_hosts)
        case "document", "text":
            return needed(source, "data")
    if is_result:
        return left_out("A PDF or other file")
    message = "This server takes images as base64, and documents only as plain text."
    raise InvalidRequest(message, field="messages")


def _without_billing(content: Content) -> Content:
    """The header is one line, either in a block of its own or before other text."""
    kept = (
        part.partition("\n")[2].lstrip("\n")
        if isinstance(part, str) and part.startswith(_BILLING)
        else part
        for part in content
    )
    return [part for part in kept if part]
