"""One request, and its body in each dialect."""

import enum
import functools
import ipaddress
import itertools
from dataclasses import dataclass, field
from typing import Any

from benchmarks.harness import sessions
from benchmarks.standin.script import AGENT_TOKENS, MODEL, Script

_PROSE = 'She set the lamp down — "It\'s later than you think," she said — and shut the door.\n'


class Api(enum.Enum):
    CHAT = ("/v1/chat/completions", False)
    CHAT_STREAM = ("/v1/chat/completions", True)
    COMPLETION = ("/v1/completions", False)
    COMPLETION_STREAM = ("/v1/completions", True)
    GENERATE = ("/api/v1/generate", False)
    KOBOLD_STREAM = ("/api/extra/generate/stream", True)
    WEBSOCKET = ("/api/v1/stream", True)
    MESSAGES_STREAM = ("/v1/messages", True)
    RESPONSES_STREAM = ("/v1/responses", True)
    OLLAMA_STREAM = ("/api/chat", True)

    def __init__(self, path: str, streamed: bool) -> None:
        self.path = path
        self.streamed = streamed
        self.openai = path.endswith("/completions")


_TURNS = {
    Api.MESSAGES_STREAM: sessions.anthropic_turn,
    Api.RESPONSES_STREAM: sessions.responses_turn,
}


@dataclass(frozen=True)
class Job:
    api: Api = Api.CHAT
    tokens: int = 16
    pace_ms: int = 0
    hold: bool = False
    prompt_chars: int = 80
    messages: int = 1
    stop_strings: int = 0
    rounds: range = range(0)  # of tool calls before this turn; with any, it is an agent's
    calls: bool = False  # whether the reply reasons first, and ends in a tool call
    genkey: bool = False
    model: str = MODEL
    user: int | None = None  # by default each job is a new user, so no per-address limit refuses it
    id: int = field(default_factory=itertools.count(1).__next__, init=False)

    @property
    def script(self) -> Script:
        return Script(self.id, self.pace_ms, self.hold, self.calls)

    @property
    def expected_text(self) -> str:
        return self.script.text(AGENT_TOKENS if self.calls else self.tokens)

    @property
    def address(self) -> str:
        """Only ever named in a forwarding header; nothing connects to it."""
        user = self.id if self.user is None else self.user
        return str(ipaddress.IPv4Address("10.0.0.0") + user)

    def body(self) -> dict[str, Any]:
        streamed = {"model": self.model, "stream": True}
        if self.rounds:
            length = "max_output_tokens" if self.api is Api.RESPONSES_STREAM else "max_tokens"
            turn = _TURNS.get(self.api, sessions.chat_turn)(self.rounds, self.script.tag())
            return (
                streamed
                | turn
                | {length: 1000 if self.calls else self.tokens, "stream": self.api.streamed}
            )
        match self.api:
            case Api.MESSAGES_STREAM:
                return streamed | {"messages": self._chat(), "max_tokens": self.tokens}
            case Api.RESPONSES_STREAM:
                return streamed | {"input": self._chat(), "max_output_tokens": self.tokens}
            case Api.OLLAMA_STREAM:
                options = {"num_predict": self.tokens}
                return streamed | {"messages": self._chat(), "options": options}
        body = self._openai_fields() if self.api.openai else self._kobold_fields()
        if self.api.path == Api.CHAT.path:
            body["messages"] = self._chat()
        else:
            body["prompt"] = _prose(self.prompt_chars) + self.script.tag()
        return body

    def _openai_fields(self) -> dict[str, Any]:
        fields = {"model": self.model, "max_tokens": self.tokens, "stream": self.api.streamed}
        return {**fields, "stop": self._stops()} if self.stop_strings else fields

    def _kobold_fields(self) -> dict[str, Any]:
        fields: dict[str, Any]
        if self.api is Api.WEBSOCKET:
            fields = {"max_new_tokens": self.tokens, "stopping_strings": self._stops()}
        else:
            fields = {"max_length": self.tokens, "stop_sequence": self._stops()}
        return {**fields, "genkey": f"KCPP{self.id}"} if self.genkey else fields

    def _stops(self) -> list[str]:
        """Each begins like the engine's text, and none ever matches."""
        return [f"\nThen{number}:" for number in range(self.stop_strings)]

    def _chat(self) -> list[dict[str, str]]:
        content = _prose(self.prompt_chars // self.messages)
        history = [
            {"role": "assistant" if turns_left % 2 else "user", "content": content}
            for turns_left in range(self.messages - 1, 0, -1)
        ]
        return [*history, {"role": "user", "content": content + self.script.tag()}]


@functools.cache
def _prose(characters: int) -> str:
    return (_PROSE * (characters // len(_PROSE) + 1))[:characters]
