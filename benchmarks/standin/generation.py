"""One reply, written at its script's pace."""

import asyncio
from typing import Any

from benchmarks.standin.framing import Framing
from benchmarks.standin.records import Recorder
from benchmarks.standin.script import (
    AGENT_TOKENS,
    TOKEN_CHARS,
    TOKENS_BEFORE_HOLD,
    WORDS,
    find_script,
)


def prompt_of(body: dict[str, Any]) -> str:
    if "messages" not in body:
        return str(body["prompt"])
    contents = (message["content"] or "" for message in body["messages"])
    return "".join(
        content if isinstance(content, str) else "".join(part["text"] for part in content)
        for content in contents
    )


def count_tokens(prompt: str) -> int:
    return len(prompt) // TOKEN_CHARS + 1


def _call(arguments: str) -> list[dict[str, Any]]:
    opening = {"id": "call_new", "type": "function", "function": {"name": "tool_0"}}
    rest = (
        {"function": {"arguments": arguments[at : at + 4]}} for at in range(0, len(arguments), 4)
    )
    return [{"tool_calls": [{"index": 0, **piece}]} for piece in (opening, *rest)]


class Generation:
    def __init__(
        self,
        body: dict[str, Any],
        transport: asyncio.Transport,
        recorder: Recorder,
        held: list["Generation"],
        is_last: bool,
    ) -> None:
        chat = "messages" in body
        prompt = prompt_of(body)
        script, said = find_script(prompt)
        if chat and not body.get("continue_final_message"):
            said = ""  # a new turn starts afresh, so a gateway that forgets the flag is caught
        self._tokens = int(body.get("max_completion_tokens") or body.get("max_tokens") or 16)
        self._tokens = AGENT_TOKENS - len(said) // TOKEN_CHARS if script.calls else self._tokens
        self._text = text = script.text(self._tokens, len(said))
        self._pieces: list[str | dict[str, Any]] = [
            text[at : at + TOKEN_CHARS] for at in range(0, len(text), TOKEN_CHARS)
        ]
        if script.calls:
            thoughts = [] if said else [{"reasoning": word} for word in WORDS[:8]]
            self._pieces = [*thoughts, *self._pieces, *_call(script.arguments)]
            self._tokens = len(self._pieces)
        self._pace = script.pace_ms / 1000
        self._hold_after = TOKENS_BEFORE_HOLD if script.hold else None
        self._streamed = bool(body.get("stream"))
        self._transport, self._recorder, self._held = transport, recorder, held
        self._serial = recorder.arrived(script.job)
        options = body.get("stream_options") or {}
        self._framing = Framing(self._serial, chat, count_tokens(prompt), options)
        self._loop = asyncio.get_running_loop()
        self._due = self._loop.time()
        self._sent = 0
        self._over = False
        self._is_last = is_last  # of its connection, which uvicorn then closes

    def start(self) -> None:
        if self._streamed:
            self._transport.write(self._framing.opening(self._is_last))
            self.resume(1)
        elif self._pace:
            self._loop.call_later(self._pace * self._tokens, self._send_whole)
        else:
            self._send_whole()

    def resume(self, phase: float) -> None:
        """Go on after `phase` of one token's time."""
        if self._pace:
            self._due = self._loop.time() + self._pace * phase
            self._loop.call_at(self._due, self._send_tokens)
        else:
            self._send_tokens()

    def cancel(self) -> None:
        if not self._over:
            self._end(cancelled=True)

    def _send_whole(self) -> None:
        if not self._over:
            self._end(cancelled=False)
            self._transport.write(self._framing.whole(self._text, self._tokens))

    def _send_tokens(self) -> None:
        while not self._over and not self._transport.is_closing():
            token = self._pieces[self._sent]
            self._sent += 1
            last = self._sent >= self._tokens
            if last:
                self._end(cancelled=False)  # first, so that no successor seems to overlap it
            self._transport.write(self._framing.token(token, self._sent, last))
            if last:
                self._transport.write(self._framing.closing(self._tokens))
                if self._is_last:
                    self._transport.close()
            elif self._sent == self._hold_after:
                self._held.append(self)
                return
            elif self._pace:
                self._due += self._pace
                self._loop.call_at(self._due, self._send_tokens)
                return

    def _end(self, cancelled: bool) -> None:
        self._over = True
        self._recorder.ended(self._serial, cancelled)
