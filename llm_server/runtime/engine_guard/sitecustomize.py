"""Makes a launched engine refuse every request that lacks our key.

`transformers serve` has no key, and vLLM checks its own on only some routes. Both run on uvicorn.
The engine's Python loads this file as it starts, because its folder is on that Python's path.
"""

import contextlib
import hmac
import importlib
import os
from typing import Any

_EXPECTED = f"Bearer {os.environ.get('VLLM_API_KEY')}".encode()


def _guarded(app: Any) -> Any:
    async def guard(scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, _EXPECTED):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body", "body": b"Only llm-server may call this."})

    return guard


def _install(config_class: Any) -> None:
    load = config_class.load

    def load_guarded(config: Any) -> None:
        load(config)
        config.loaded_app = _guarded(config.loaded_app)

    config_class.load = load_guarded


with contextlib.suppress(ModuleNotFoundError):  # the engine may start other Pythons too
    _install(importlib.import_module("uvicorn").Config)
