"""Send a job in its dialect and note what came back."""

import asyncio
import re
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import orjson

from benchmarks.harness.errors import BenchmarkFailed
from benchmarks.harness.jobs import Api, Job

_QUEUED = re.compile(rb": queued position=\d+ wait=([\d.]+)s")


@dataclass
class Reply:
    """Filled in as it arrives, so it can be watched meanwhile and read after a cancel."""

    job: Job
    sent_at: float = 0
    first_text_at: float | None = None
    ended_at: float = 0
    status: int | None = None
    request_id: str | None = None
    pieces: list[str] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # of each piece
    arguments: str = ""  # of the calls in the reply to a job that `calls`
    promised_starts: list[tuple[float, float]] = field(default_factory=list)  # when told, the wait
    answered: bool = False  # the response ended in good order, whatever it said
    finished: bool = False  # it carried its dialect's sign of success
    error: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def looks_complete(self) -> bool:
        return self.answered and self.finished and self.error is None

    @property
    def is_right(self) -> bool:
        job = self.job
        has_its_call = not job.calls or self.arguments == job.script.arguments
        return self.looks_complete and self.text == job.expected_text and has_its_call

    def add(self, text: str | None) -> None:
        if text:
            self.times.append(time.monotonic())
            self.first_text_at = self.times[0]
            self.pieces.append(text)

    def describe(self) -> str:
        return (
            f"{self.job.api.name} job {self.job.id} (request {self.request_id}): "
            f"status {self.status}, error {self.error}, {len(self.text)} of "
            f"{len(self.job.expected_text)} characters, ending {self.text[-120:]!r}"
        )


class Client:
    def __init__(self, http: aiohttp.ClientSession, port: int, key: str | None = None) -> None:
        self.http = http
        self.url = f"http://127.0.0.1:{port}"
        self.keys: dict[int, str] = {}  # by user
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"

    async def ask(self, job: Job) -> Reply:
        return await self.require(Reply(job))

    async def require(self, reply: Reply) -> Reply:
        """Accepts only the exact text, so that a wrong answer cannot look fast."""
        await self.attempt(reply)
        if not reply.is_right:
            raise BenchmarkFailed(f"Wrong reply to {reply.describe()}")
        return reply

    async def attempt(self, reply: Reply) -> Reply:
        """A failure is noted in the reply, not raised."""
        headers = {**self._headers, "X-Forwarded-For": reply.job.address}
        if key := self.keys.get(reply.job.user or 0):
            headers["Authorization"] = f"Bearer {key}"
        body = orjson.dumps(reply.job.body())
        exchange = self._websocket if reply.job.api is Api.WEBSOCKET else self._post
        reply.sent_at = time.monotonic()
        try:
            await exchange(reply, headers, body)
        except (aiohttp.ClientError, OSError) as error:
            reply.error = repr(error)
        finally:
            reply.ended_at = time.monotonic()
        return reply

    async def _post(self, reply: Reply, headers: dict[str, str], body: bytes) -> None:
        api = reply.job.api
        async with self.http.post(self.url + api.path, data=body, headers=headers) as response:
            reply.status = response.status
            reply.request_id = response.headers.get("X-Request-Id")
            if response.status != 200:
                reply.error = (await response.text())[:300]
            elif api.streamed:
                await _read_events(reply, response.content)
            else:
                _take(reply, orjson.loads(await response.read()))
            reply.answered = True
            # Kobold has no sign of success: an orderly end is all that its clients see.
            reply.finished |= not api.openai

    async def _websocket(self, reply: Reply, headers: dict[str, str], body: bytes) -> None:
        url = self.url + reply.job.api.path
        # With compression, as SillyTavern connects.
        async with (
            asyncio.timeout(self.http.timeout.total),
            self.http.ws_connect(url, headers=headers, compress=15) as socket,
        ):
            reply.status = 101
            await socket.send_str(body.decode())
            async for message in socket:
                if message.type is not aiohttp.WSMsgType.TEXT:
                    break
                frame = orjson.loads(message.data)
                if frame["event"] == "text_stream":
                    reply.add(frame["text"])
                elif frame["event"] == "stream_end":
                    reply.request_id = frame.get("request_id")
                    reply.answered = reply.finished = True
                    return
            reply.error = "closed without stream_end"


async def _read_events(reply: Reply, stream: aiohttp.StreamReader) -> None:
    partial = b""
    async for data in stream.iter_any():
        *lines, partial = (partial + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                _take(reply, orjson.loads(line[6:]))
            elif line.startswith(b"{"):
                _take(reply, orjson.loads(line))
            elif line and (queued := _QUEUED.match(line)):
                reply.promised_starts.append((time.monotonic(), float(queued[1])))


def _take(reply: Reply, message: dict[str, Any]) -> None:
    """Reads a whole body or one event, of any HTTP dialect."""
    if message.get("error"):
        reply.error = str(message["error"])[:300]
    if reply.job.calls:
        return _take_agents(reply, message)
    match message:
        case {"token": text} | {"delta": str(text) | {"text": text}}:
            reply.add(text)
        case {"message": {"content": str(text)}}:
            reply.add(text)
    for choice in message.get("choices") or message.get("results") or ():
        said = choice.get("delta") or choice.get("message") or {}
        reply.add(said.get("reasoning") or said.get("reasoning_content"))
        reply.add(choice.get("text") or said.get("content"))
        for call in said.get("tool_calls") or ():
            reply.add(call["function"].get("arguments"))
        reply.finished |= choice.get("finish_reason") in ("length", "stop", "tool_calls")
    return None


def _take_agents(reply: Reply, message: dict[str, Any]) -> None:
    """Leaves out the reasoning, which another engine may begin afresh."""
    match message:
        case {"type": "response.output_text.delta", "delta": text} | {"delta": {"text": text}}:
            reply.add(text)
        case {"type": "response.function_call_arguments.delta", "delta": text} | {
            "delta": {"partial_json": text}
        }:
            reply.arguments += text
        case {"choices": [choice]}:
            said = choice.get("delta") or choice.get("message") or {}
            reply.add(said.get("content"))
            reply.arguments += "".join(
                it["function"].get("arguments", "") for it in said.get("tool_calls", ())
            )
            reply.finished |= choice["finish_reason"] == "tool_calls"
