"""Requests to Ollama's API, and the Generations that they stand for."""

from collections import defaultdict, deque
from typing import Annotated, Literal, NotRequired

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest
from llm_server.generation import Generation, Json
from llm_server.generation_options import JsonOutput, Thinking, Tools, function_tool
from llm_server.routes.http.fields import GenerationFields, at_most, fill, refuse
from llm_server.sampling import FAIL_FAST, Whole
from llm_server.text.chats import Chat, Content, Image
from llm_server.text.openai_options import MAX_LOGPROBS

Images = Annotated[list[str], FAIL_FAST] | None

# How the base64 of each begins. Ollama's clients do not say which it is.
_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}


class Called(TypedDict):
    name: str
    arguments: NotRequired[Json | str | None]


class OllamaCall(TypedDict):
    id: NotRequired[str | None]
    function: Called


class OllamaMessage(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | None]
    thinking: NotRequired[str | None]
    images: NotRequired[Images]
    tool_calls: NotRequired[Annotated[list[OllamaCall], FAIL_FAST] | None]
    tool_name: NotRequired[str | None]
    tool_call_id: NotRequired[str | None]


class Offered(TypedDict):
    name: str
    description: NotRequired[str | None]
    parameters: NotRequired[Json | None]


class OllamaTool(TypedDict):
    function: Offered


class OllamaFields(BaseModel):
    model: str = Field("", max_length=512)
    stream: bool = True
    options: GenerationFields = GenerationFields.model_validate({})
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    truncate: bool | None = None
    logprobs: bool = False
    top_logprobs: Whole = Field(0, ge=0, le=MAX_LOGPROBS)

    def generation(self, settings: Settings) -> Generation:
        generation = self.options.generation(settings)
        generation.model = self.model
        generation.trim = settings.openai_silent_trim if self.truncate is None else self.truncate
        generation.options.logprobs = self.top_logprobs if self.logprobs else None
        if wanted := self.format:
            generation.options.output = JsonOutput(wanted if isinstance(wanted, dict) else None)
        return generation

    def thinking(self) -> Thinking:
        think = self.think
        return Thinking.of(True, think) if isinstance(think, str) else Thinking(think)


class OllamaChatFields(OllamaFields):
    messages: Annotated[list[OllamaMessage], FAIL_FAST] = []
    tools: Annotated[list[OllamaTool], FAIL_FAST] = []

    def generation(self, settings: Settings) -> Generation:
        at_most(settings.max_messages, len(self.messages), "messages", "messages")
        generation = super().generation(settings)
        offered = (tool["function"] for tool in self.tools)
        tools = [
            function_tool(tool["name"], tool.get("description"), tool.get("parameters"))
            for tool in offered
        ]
        generation.options.tools, generation.options.thinking = Tools(tools), self.thinking()
        if self.messages:
            fill(generation, _chat_of(self.messages), "messages")
        return generation


class OllamaGenerateFields(OllamaFields):
    prompt: str = ""
    system: str = ""
    suffix: str = ""
    images: Images = None
    raw: bool = False
    template: object = Field(None, description="Refused.")
    context: object = Field(None, description="Refused.")

    def generation(self, settings: Settings) -> Generation:
        refuse(self, "template", "context")
        generation = super().generation(settings)
        if self.raw or self.suffix:
            if self.images:
                raise InvalidRequest("A raw prompt cannot have images.", field="images")
            generation.prompt, generation.options.suffix = self.prompt, self.suffix
        elif self.prompt or self.images:
            chat = Chat()
            chat.system([self.system])
            chat.user(_content(self.prompt, self.images))
            generation.options.thinking = self.thinking()
            fill(generation, chat, "prompt")
        return generation


class _CallIds:
    """The SDK drops the ids of calls, so results are paired with them by name and order."""

    def __init__(self) -> None:
        self._count = 0
        self._waiting: dict[str | None, deque[str]] = defaultdict(deque)  # None holds all
        self._answered: set[str] = set()

    def begin_turn(self) -> None:
        self._waiting.clear()
        self._answered.clear()

    def add(self, call: OllamaCall) -> str:
        self._count += 1
        call_id = call.get("id") or f"call{self._count:05}"  # Mistral wants nine letters or digits
        self._waiting[call["function"]["name"]].append(call_id)
        self._waiting[None].append(call_id)
        return call_id

    def answer(self, message: OllamaMessage) -> str:
        given = message.get("tool_call_id")
        call_id = given or self._first(message.get("tool_name")) or self._first(None) or "call00000"
        self._answered.add(call_id)
        return call_id

    def _first(self, name: str | None) -> str | None:
        waiting = self._waiting[name]
        while waiting and waiting[0] in self._answered:
            waiting.popleft()
        return waiting[0] if waiting else None


def _chat_of(messages: list[OllamaMessage]) -> Chat:
    chat, calls = Chat(), _CallIds()
    for message in messages:
        text = message.get("content") or ""
        match message["role"]:
            case "assistant":
                chat.reasoning(message.get("thinking") or "")
                chat.assistant(text)
                calls.begin_turn()
                for call in message.get("tool_calls") or ():
                    function = call["function"]
                    chat.call(calls.add(call), function["name"], function.get("arguments") or {})
            case "tool":
                chat.result(calls.answer(message), _content(text, message.get("images")))
            case "user":
                chat.user(_content(text, message.get("images")))
            case _:
                chat.system([text])
    return chat


def _content(text: str, images: Images) -> Content:
    urls = (
        image
        if image.startswith("data:")
        else f"data:image/{_IMAGE_TYPES.get(image[:4], 'png')};base64,{image}"
        for image in images or ()
    )
    return [text, *map(Image, urls)]
