"""A request to the Responses API, and the Generation that it stands for."""

from functools import cached_property
from itertools import pairwise
from typing import Annotated, Literal, NotRequired

import orjson
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest
from llm_server.generation import Generation, Json
from llm_server.generation_options import JsonOutput, Thinking, Tools
from llm_server.messages import left_out
from llm_server.routes.http.fields import GenerationFields, at_most, fill, needed
from llm_server.routes.responses.items import ResponseTool, Toolbox, flat_name, is_run_by_openai
from llm_server.sampling import FAIL_FAST, Whole, named
from llm_server.text.chats import Chat, Content, Image
from llm_server.text.openai_options import MAX_LOGPROBS

_BRING_TOOLS = ("additional_tools", "tool_search_output")
_NOTHING_STORED = "This server stores no responses, so it cannot use {}. Send the whole input."


class Piece(TypedDict):
    type: str
    text: NotRequired[str]
    refusal: NotRequired[str]
    image_url: NotRequired[str | None]


Pieces = str | Annotated[list[Piece], FAIL_FAST] | None


class Item(TypedDict):
    type: NotRequired[str | None]
    role: NotRequired[Literal["user", "assistant", "system", "developer"]]
    status: NotRequired[str | None]
    content: NotRequired[Pieces]
    summary: NotRequired[Pieces]
    call_id: NotRequired[str | None]
    name: NotRequired[str | None]
    namespace: NotRequired[str | None]
    arguments: NotRequired[str | Json]
    input: NotRequired[str]
    output: NotRequired[Pieces | Json]
    tools: NotRequired[Annotated[list[ResponseTool], FAIL_FAST]]


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "reply"
    json_schema: Json = Field({}, alias="schema")
    strict: bool | None = None


class TextOptions(BaseModel):
    format: TextFormat | None = None


class ReasoningOptions(BaseModel):
    effort: str | None = None
    summary: str | None = named("summary", "generate_summary")


class NamedChoice(BaseModel):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ResponseTool], FAIL_FAST] = []


class ResponseFields(GenerationFields):
    input: str | Annotated[list[Item], FAIL_FAST]
    instructions: str | None = None
    max_tokens: Whole | None = named("max_output_tokens", "max_tokens")
    stream: bool = False
    tools: Annotated[list[ResponseTool], FAIL_FAST] = Field([])
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions.model_validate({})
    truncation: Literal["auto", "disabled"] = "disabled"
    previous_response_id: str = Field("", description="Refused.")
    conversation: str | Json = Field("", description="Refused.")
    top_logprobs: Whole = Field(0, ge=0, le=MAX_LOGPROBS)
    include: Annotated[list[str], FAIL_FAST] = Field([])
    background: bool = Field(False, description="Refused.")

    @cached_property
    def toolbox(self) -> Toolbox:
        choice, tools = self.tool_choice, list(self.tools)
        for item in self.input if isinstance(self.input, list) else ():
            tools += item.get("tools", ()) if item.get("type") in _BRING_TOOLS else ()
        if isinstance(choice, str) or choice.type != "allowed_tools":
            return Toolbox(tools)
        allowed = {tool.get("name") for tool in choice.tools}
        return Toolbox([tool for tool in tools if tool.get("name") in allowed])

    def generation(self, settings: Settings) -> Generation:
        for name in ("previous_response_id", "conversation", "background"):
            if getattr(self, name):
                raise InvalidRequest(_NOTHING_STORED.format(name), field=name)
        given = self.input
        items = given if isinstance(given, list) else [Item(role="user", content=given)]
        at_most(settings.max_messages, len(items), "items", "input")
        generation = super().generation(settings)
        generation.trim = settings.openai_silent_trim or self.truncation == "auto"
        generation.options.tools = self._tools()
        generation.options.thinking = Thinking.of(None, self.reasoning.effort)
        if (wanted := self.text.format) and wanted.type != "text":
            schema = wanted.json_schema if wanted.type == "json_schema" else None
            generation.options.output = JsonOutput(schema, wanted.name, wanted.strict)
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            generation.options.logprobs = self.top_logprobs
        chat = Chat()
        chat.system([self.instructions or ""])
        for before, item in pairwise([Item(), *items]):
            _add(item, before, chat, settings)
        is_answered = bool(items) and items[-1].get("status") == "completed"
        fill(generation, chat, "input", may_continue=not is_answered)
        return generation

    def _tools(self) -> Tools:
        functions = self.toolbox.functions
        choice = self.tool_choice
        parallel = self.parallel_tool_calls
        if isinstance(choice, str):
            return Tools(functions, choice, None, parallel)
        if choice.type == "allowed_tools":
            return Tools(functions, choice.mode, None, parallel)
        return Tools(functions, "required", flat_name(choice.name, choice.namespace), parallel)


def _add(item: Item, before: Item, chat: Chat, settings: Settings) -> None:
    match item.get("type") or "message":
        case "message":
            role, content = needed(item, "role"), _content(item.get("content"), settings)
            if role == "assistant":
                chat.assistant(_text(content), goes_on="role" not in before)
            elif role == "user":
                chat.user(content)
            else:
                chat.system(content)
        case "reasoning":
            chat.reasoning(_text(_content(item.get("content") or item.get("summary"), settings)))
        case "function_call" | "custom_tool_call":
            name = flat_name(needed(item, "name"), item.get("namespace"))
            arguments = {"input": item["input"]} if "input" in item else item.get("arguments", "")
            chat.call(needed(item, "call_id"), name, arguments)
        case "function_call_output" | "custom_tool_call_output":
            output = item.get("output")
            given = orjson.dumps(output).decode() if isinstance(output, dict) else output
            chat.result(needed(item, "call_id"), _content(given, settings, is_result=True))
        case "item_reference":
            raise InvalidRequest(_NOTHING_STORED.format("an item_reference"), field="input")
        case kind if kind not in _BRING_TOOLS and not is_run_by_openai(kind):
            raise InvalidRequest(f"This server takes no item of type {kind[:64]}.", field="input")


def _content(pieces: Pieces, settings: Settings, is_result: bool = False) -> Content:
    if not isinstance(pieces, list):
        return [pieces or ""]
    content: Content = []
    for piece in pieces:
        if piece["type"] == "input_image":
            content.append(Image.checked(needed(piece, "image_url"), settings.allowed_media_hosts))
        elif piece["type"] == "input_file" and is_result:
            content.append(left_out("A PDF or other file"))
        elif piece["type"] in ("input_file", "input_audio"):
            message = f"This server takes text and images, but no {piece['type']}."
            raise InvalidRequest(message, field="input")
        elif piece["type"].endswith(("text", "refusal")):
            content.append(piece.get("refusal") or needed(piece, "text"))
    return content


def _text(content: Content) -> str:
    return "".join([part for part in content if isinstance(part, str)])
