"""What coders' agents, and the members who chat beside them, ask of the chat API."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.fleet.chat_gpu import Json, words_of
from benchmarks.fleet.chats import words
from benchmarks.fleet.scenes import Scene
from benchmarks.fleet.traces import Step, Trace
from benchmarks.fleet.vllm_api import MODEL
from benchmarks.harness.jobs import Api, Job

# These are sizes in life, which a scene scales.
_HARNESS, _CARD, _MESSAGE, _THOUGHT, _ANSWER = 15_000, (3000, 11_000), 150, 100, 250
_ROUNDING = 100  # The traces count repeated tokens in whole blocks.
_TOOL = {"name": "edit", "description": "Edit.", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True)
class ChatTurn(Job):
    api: Api = Api.CHAT_STREAM
    chat: tuple[Json, ...] = ()
    think: int = 0
    say: int = 2
    call: int = 0
    has_tools: bool = False

    @property
    def answer(self) -> Json:
        message: Json = {"role": "assistant", "content": _counted("w", self.say)}
        if self.think:
            message["reasoning"] = _counted("r", self.think)
        if self.call:
            function = {"name": "edit", "arguments": self._arguments}
            call = {"id": f"call{len(self.chat)}", "type": "function", "function": function}
            message["tool_calls"] = [call]
        return message

    @property
    def expected_text(self) -> str:
        return _counted("r", self.think) + _counted("w", self.say) + self._arguments

    @property
    def _arguments(self) -> str:
        return json.dumps({"text": _counted("a", self.call)}) if self.call else ""

    def body(self) -> dict[str, Any]:
        length = self.think + self.say + self.call + 8
        body = {"model": MODEL, "messages": self.chat, "max_tokens": length, "stream": True}
        return (
            body | {"tools": [{"type": "function", "function": _TOOL}]} if self.has_tools else body
        )


def asking(
    chat: list[Json], text: str, think: int, say: int, call: int = 0, **job: Any
) -> ChatTurn:
    """Adds a user's or tool's message to the chat, and then the answer that is to come."""
    message = {"role": "user", "content": f"{text} {{{{think={think} say={say} call={call}}}}}"}
    if chat and (calls := chat[-1].get("tool_calls")):
        message |= {"role": "tool", "tool_call_id": calls[0]["id"]}
    turn = ChatTurn(chat=(*chat, message), think=think, say=say, call=call, **job)
    chat += [message, turn.answer]
    return turn


def member_turns(scene: Scene, seed: int, user: int) -> Iterator[ChatTurn]:
    rng = random.Random(f"{seed} member {user}")
    chat = [{"role": "system", "content": words(rng, scene.scaled(rng.randint(*_CARD)))}]
    think, say = scene.scaled(_THOUGHT), scene.scaled(_ANSWER)
    while True:
        yield asking(chat, words(rng, scene.scaled(_MESSAGE) - 3), think, say, user=user)


def session_turns(
    scene: Scene, traces: list[Trace], seed: int, user: int, lane: int
) -> Iterator[tuple[float, ChatTurn]]:
    """Yields each turn with the pause before it. The first session is joined in its middle."""
    rng = random.Random(f"{seed} coder {user} {lane}")
    harness = words(random.Random(f"{seed} harness"), scene.scaled(_HARNESS))
    trace = rng.choice(traces)
    skipped = len(trace) // 2
    while True:
        chat = [{"role": "system", "content": harness}]
        for at, step in enumerate(trace):
            if at and step.repeated < trace[at - 1].prompt - _ROUNDING:
                while len(chat) > 1 and _size(chat) > scene.scaled(step.repeated):
                    del chat[-2:]
            turn = _turn(scene, rng, chat, step, user)
            if at >= skipped:
                yield min(step.pause * scene.scale, scene.longest_agent_pause), turn
        trace, skipped = rng.choice(traces), 0


def _turn(scene: Scene, rng: random.Random, chat: list[Json], step: Step, user: int) -> ChatTurn:
    text = words(rng, max(scene.scaled(step.prompt) - _size(chat), 1))
    length = max(scene.scaled(min(step.reply, 8000)), 4)
    think, call = length // 3 * step.reasons, length // 2 * step.calls
    return asking(chat, text, think, length - think - call, call, user=user, has_tools=True)


def _size(chat: list[Json]) -> int:
    return len(words_of({"messages": chat}))


def _counted(letter: str, count: int) -> str:
    return "".join(f" {letter}{at}" for at in range(count))
