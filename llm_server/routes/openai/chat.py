"""`/v1/chat/completions`."""

from typing import Annotated

from pydantic import Field

from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest
from llm_server.events import Choice
from llm_server.generation import Generation, Json
from llm_server.messages import Message, normalised
from llm_server.routes.http.body import validated
from llm_server.routes.http.fields import at_most, refuse
from llm_server.routes.openai.handler import OpenAIFields, OpenAIHandler
from llm_server.sampling import FAIL_FAST
from llm_server.text.openai_options import ChatOptionFields
from llm_server.text.openai_replies import beside_content


class ChatFields(OpenAIFields, ChatOptionFields):
    messages: Annotated[list[Message], Field(min_length=1), FAIL_FAST]
    functions: Annotated[list[Json], FAIL_FAST] | None = None
    documents: object = Field(None, description="Refused.")
    audio: object = Field(None, description="Refused.")

    def generation(self, settings: Settings) -> Generation:
        refuse(self, "documents", "audio")
        at_most(settings.max_messages, len(self.messages), "messages", "messages")
        if self.functions and not self.tools:
            message = "The field functions is OpenAI's old form, which engines lack. Use tools."
            raise InvalidRequest(message, field="functions")
        generation = super().generation(settings)
        hosts = settings.allowed_media_hosts
        generation.messages = [normalised(message, hosts) for message in self.messages]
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
