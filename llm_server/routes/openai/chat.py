"""`/v1/chat/completions`."""

from typing import Annotated

from pydantic import Field

from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest
from llm_server.events import Choice
from llm_server.generation import Generation, Json
from llm_server.routes.http.body import validated
from llm_server.routes.http.fields import at_most, refuse
from llm_server.routes.openai.handler import MOST_LOGPROBS, OpenAIFields, OpenAIHandler
from llm_server.routes.openai.messages import Message, for_engine
from llm_server.sampling import FAIL_FAST, FEW, UNSAFE_TEMPLATE_ARGUMENTS, Whole
from llm_server.text.messages import beside_content


class ChatFields(OpenAIFields):
    messages: Annotated[list[Message], Field(min_length=1), FAIL_FAST]
    tools: Annotated[list[Json], FAIL_FAST] | None = None
    functions: Annotated[list[Json], FAIL_FAST] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | Whole = False
    top_logprobs: Whole | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool | None = None
    thinking_token_budget: Whole | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Annotated[dict[str, bool | int | float | str | None], FEW] | None = None

    documents: object = Field(None, description="Refused.")
    audio: object = Field(None, description="Refused.")

    def generation(self, settings: Settings) -> Generation:
        refuse(self, "documents", "audio")
        at_most(settings.max_messages, len(self.messages), "messages", "messages")
        if self.functions and not self.tools:
            message = "The field functions is OpenAI's old form, which engines lack. Use tools."
            raise InvalidRequest(message, field="functions")
        generation = super().generation(settings)
        generation.messages = [for_engine(message, settings) for message in self.messages]
        options = generation.options
        options |= self.given(
            "reasoning_effort",
            "include_reasoning",
            "thinking_token_budget",
            "add_generation_prompt",
        )
        if self.tools:
            options |= self.given("tools", "tool_choice", "parallel_tool_calls")
        if self.logprobs:
            count = self.top_logprobs or (0 if self.logprobs is True else self.logprobs)
            options |= {"logprobs": True, "top_logprobs": min(max(count, 0), MOST_LOGPROBS)}
        if self.continue_final_message:
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        if arguments := self.chat_template_kwargs:
            safe = arguments.keys() - UNSAFE_TEMPLATE_ARGUMENTS
            options["chat_template_kwargs"] = {name: arguments[name] for name in safe}
        return generation


class ChatHandler(OpenAIHandler):
    api = "openai-chat"
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self) -> None:
        super().__init__()
        self._begun: set[int] = set()

    def parse(self, body: Json) -> Generation:
        return self.generation_of(validated(ChatFields, body))

    def encode_choice(self, choice: Choice) -> Json:
        others = beside_content(choice.parts)
        content = (choice.text or None) if "tool_calls" in others else choice.text
        return {"message": {"role": "assistant", "content": content, **others}}

    def encode_change(self, index: int, change: Json) -> Json:
        if index not in self._begun:  # only once: the SDK would join repeats
            self._begun.add(index)
            change["role"] = "assistant"
        return {"delta": change}

    def _chunk(
        self, index: int, change: Json, logprobs: Json | None = None, reason: str | None = None
    ) -> bytes:
        # The role goes ahead alone: the SDK takes the logprobs of a first chunk twice.
        role = super()._chunk(index, {}) if logprobs and index not in self._begun else b""
        return role + super()._chunk(index, change, logprobs, reason)
