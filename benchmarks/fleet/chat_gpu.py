"""A paged GPU behind vLLM's chat API. A token is a word.

`{{think=T say=S call=C}}` in the last user's or tool's message makes the reply T words of reasoning
(" r0 r1 ..."), S of text (" w0 w1 ...") and, unless C is 0, a call of `edit` with C words.
"""

import json
import re
import secrets
import zlib
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from benchmarks.fleet.paged_gpu import BLOCK, PagedGpu, Sequence
from benchmarks.fleet.vllm_api import event, listen, metrics_page

Json = dict[str, Any]


def words_of(body: Json) -> list[str]:
    words = json.dumps(body["tools"]).split() if body.get("tools") else []
    for message in body["messages"]:
        content = message.get("content") or ""
        text = content if isinstance(content, str) else " ".join(part["text"] for part in content)
        thought = message.get("reasoning") or message.get("reasoning_content") or ""
        words += [f"<{message['role']}>", *thought.split(), *text.split()]
        for call in message.get("tool_calls") or ():
            words += json.loads(call["function"]["arguments"]).get("text", "").split()
    return words if body.get("continue_final_message") else [*words, "<assistant>"]


def script_of(body: Json) -> list[str]:
    """As on vLLM, continuing a message closes its reasoning."""
    messages = body["messages"]
    asked = [str(message["content"]) for message in messages if message["role"] in ("user", "tool")]
    found = re.search(r"\{\{think=(\d+) say=(\d+) call=(\d+)", asked[-1])
    counts = list(map(int, found.groups())) if found else [0, 16, 0]
    script = [
        f"{kind}{at}" for kind, count in zip("rwa", counts, strict=True) for at in range(count)
    ]
    if body.get("continue_final_message"):
        return script[counts[0] + len((messages[-1].get("content") or "").split()) :]
    return script


def _delta(word: str, is_last: bool) -> Json:
    if word[0] != "a":
        return {"reasoning" if word[0] == "r" else "content": f" {word}"}
    arguments = f" {word}" + '"}' * is_last
    if word != "a0":
        return {"tool_calls": [{"index": 0, "function": {"arguments": arguments}}]}
    function = {"name": "edit", "arguments": '{"text": "' + arguments}
    return {"tool_calls": [{"index": 0, "id": "call_1", "type": "function", "function": function}]}


@dataclass(kw_only=True)
class ChatGpu(PagedGpu):
    port: int
    context: int
    has_metrics: bool = True
    tells_memory: bool = True
    keeps_prefixes: bool = True

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        words, script = words_of(body), script_of(body)
        if (prompt := len(words)) >= self.context:
            message = f"This model's maximum context length is {self.context} tokens."
            return web.json_response({"error": {"message": message, "code": 400}}, status=400)
        limit = min(body.get("max_tokens") or self.context, self.context - prompt)
        salt = body.get("cache_salt") or "" if self.keeps_prefixes else secrets.token_hex()
        seq = Sequence(words, script[:limit], salt)
        ending = "tool_calls" if script and script[-1][0] == "a" else "stop"
        options = body.get("stream_options") or {}
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

        async def send(delta: Json, made: int, reason: str | None = None) -> None:
            choice = {"index": 0, "delta": delta, "finish_reason": reason}
            usage = (prompt, made) if options.get("continuous_usage_stats") else None
            await response.write(event("chat.completion.chunk", [choice], usage))

        if seq.script:
            self.add(seq)
        try:
            await response.prepare(request)
            for made in range(1, len(seq.script) + 1):
                await send(_delta(await seq.out.get(), made == len(script)), made)
            await send({}, seq.made, "length" if limit < len(script) else ending)
            if options.get("include_usage"):
                await response.write(event("chat.completion.chunk", [], (prompt, seq.made)))
            await response.write(b"data: [DONE]\n\n")
        except ConnectionError:
            pass
        finally:
            self.leave(seq)
        return response

    async def tokenize(self, request: web.Request) -> web.Response:
        body = await request.json()
        words = words_of(body) if "messages" in body else body["prompt"].split()
        ids = [zlib.crc32(word.encode()) % 50_000 for word in words]
        return web.json_response({"count": len(ids), "max_model_len": self.context, "tokens": ids})

    async def metrics(self, _: web.Request) -> web.Response:
        used = 1 - self.room / (self.kv // BLOCK)
        return metrics_page(self, used, self.kv if self.tells_memory else 0)

    async def serve(self) -> None:
        routes = [
            web.post("/v1/chat/completions", self.chat),
            web.post("/tokenize", self.tokenize),
        ]
        if self.has_metrics:
            routes.append(web.get("/metrics", self.metrics))
        await listen(self, self.context, routes)
        await self.loop()
