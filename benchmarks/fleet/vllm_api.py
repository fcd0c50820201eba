"""What both kinds of modelled GPU answer in the same way."""

import json
from collections.abc import Awaitable, Callable, Sized
from typing import Any, Protocol

from aiohttp import web

MODEL = "org/sim"


class Counted(Protocol):
    port: int
    hit: int
    seen: int
    served: int

    @property
    def running(self) -> Sized: ...

    @property
    def waiting(self) -> Sized: ...


def event(kind: str, choices: list[dict[str, Any]], usage: tuple[int, int] | None) -> bytes:
    body = {"id": "cmpl-1", "object": kind, "created": 1, "model": MODEL, "choices": choices}
    if usage:
        names = ("prompt_tokens", "completion_tokens", "total_tokens")
        body["usage"] = dict(zip(names, (*usage, sum(usage)), strict=True))
    return f"data: {json.dumps(body)}\n\n".encode()


def metrics_page(gpu: Counted, used: float, memory: int) -> web.Response:
    gauges = {
        "num_requests_running": len(gpu.running),
        "num_requests_waiting": len(gpu.waiting),
        "kv_cache_usage_perc": used,
        "prefix_cache_queries_total": gpu.seen,
        "prefix_cache_hits_total": gpu.hit,
    }
    lines = [
        f"# TYPE vllm:{name} {'counter' if name.endswith('total') else 'gauge'}\n"
        f'vllm:{name}{{engine="0",model_name="{MODEL}"}} {float(value)}\n'
        for name, value in gauges.items()
    ]
    if memory:
        labels = f'block_size="16",engine="0",num_gpu_blocks="{memory // 16}"'
        lines += [
            "# TYPE vllm:cache_config_info gauge\n",
            f"vllm:cache_config_info{{{labels}}} 1.0\n",
        ]
    return web.Response(text="".join(lines))


async def listen(gpu: Counted, context: int, routes: list[web.RouteDef]) -> None:
    model = {"id": MODEL, "owned_by": "vllm", "max_model_len": context}
    answers: dict[str, Callable[[], object]] = {
        "/health": dict,
        "/version": lambda: {"version": "0.32.0"},
        "/v1/models": lambda: {"object": "list", "data": [model]},
        "/_sim": lambda: {"hit": gpu.hit, "seen": gpu.seen, "served": gpu.served},
    }
    app = web.Application(client_max_size=1 << 26)
    app.add_routes(routes + [web.get(path, _view(answer)) for path, answer in answers.items()])
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", gpu.port, backlog=1024).start()


def _view(answer: Callable[[], object]) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def view(_: web.Request) -> web.Response:
        return web.json_response(answer())

    return view
