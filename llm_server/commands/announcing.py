"""Has a running server obey what a command has changed in SQL."""

import contextlib
import time

import click

from llm_server.config.schema import Settings
from llm_server.errors import SetupError
from llm_server.runtime.lock import published_pid, running_server
from llm_server.runtime.private_redis import private_url


def announce_change(settings: Settings, flush: bool = False) -> bool:
    """Returns whether every live process has confirmed it."""
    if not (settings.redis_url or running_server(settings.data_dir)):
        return True
    redis_url = settings.redis_url or private_url(settings.data_dir)
    if problem := _announce(redis_url, flush, is_heard=_is_serving(settings)):
        click.echo(f"Warning: {problem}. A running server follows within five seconds.", err=True)
    return problem is None


def _is_serving(settings: Settings) -> bool:
    with contextlib.suppress(SetupError):
        return running_server(settings.data_dir) and bool(published_pid(settings.data_dir))
    return False


def _announce(redis_url: str, flush: bool, *, is_heard: bool) -> str | None:
    """`is_heard` says that a process is known to be running, even if Redis lists none."""
    # Imported only now: `serve` must not import redis before gevent has patched the sockets.
    from llm_server.queue.connection import QueueUnavailable, RedisClient
    from llm_server.queue.messaging import Messaging
    from llm_server.queue.rpc import CHANGED, CONFIRM_SECONDS, FLUSH

    messaging = Messaging(RedisClient(redis_url, is_command=True))
    deadline = time.monotonic() + CONFIRM_SECONDS
    try:
        question = {"question": FLUSH if flush else CHANGED, "from": messaging.owner, "number": 0}
        while not (awaited := messaging.post(question)) and is_heard:  # Redis has just restarted.
            if time.monotonic() > deadline:
                return "the change is stored, but no process confirmed it"
            time.sleep(0.05)
        while awaited and time.monotonic() < deadline:
            awaited -= bool((message := messaging.receive()) and message["answer"])
    except QueueUnavailable:
        return "the change is stored, but Redis does not answer"
    problem = f"the change is stored, but {awaited} of the processes did not confirm it"
    return problem if awaited else None
