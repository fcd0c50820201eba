"""What to paste into each client: on the status page, and in the terminal at the start."""

from collections.abc import Sequence

from llm_server.accounts.access import who_may_use
from llm_server.config.schema import Settings
from llm_server.routes.description import Connection, Dialect


def connections(dialects: Sequence[Dialect], settings: Settings) -> list[Connection]:
    every = (connection for dialect in dialects for connection in dialect.connections)
    return [it for it in every if settings.enable_streaming or not it.is_websocket]


def banner(dialects: Sequence[Dialect], settings: Settings) -> str:
    base = settings.public_url or settings.local_url
    rows = [(f"{base}/", "Status page")]
    rows += [(it.url(base), f"{it.client}: {it.where}") for it in connections(dialects, settings)]
    width = max(len(url) for url, _ in rows)
    lines = "".join(f"  {url:{width}}  {label}\n" for url, label in rows)
    head = "llm-server is listening. Paste these into your client:"
    return f"\n{head}\n\n{lines}\n{who_may_use(settings)}\n"
