"""Connections to Redis.

redis-py's client is passed over for its connections: it costs 15% of a request's CPU, and it
retries for seconds where we would rather hear at once.
"""

import hashlib
import secrets
from pathlib import Path
from typing import Any

import gevent
import hiredis
import redis
from gevent.event import AsyncResult
from gevent.lock import BoundedSemaphore
from redis.backoff import NoBackoff
from redis.connection import AbstractConnection
from redis.retry import Retry

from llm_server.queue import REDIS_LAYOUT

TIMEOUT_SECONDS = 2.0

_LUA = Path(__file__).with_name("lua")
_MAX_CONNECTIONS = 16
_FOR_EACH_REQUEST = ("admit", "release", "shared/prompts")
# Each may use those before it.
_LIBRARY = (
    *("common", "backends", "speeds", "affinity", "shares"),
    *("swapping", "headroom", "memory", "slices", "admission", "placement"),
    *("quotas", "tickets", "granting"),
)

Command = tuple[str | bytes | float, ...]
_NOBODY: Any = None


class QueueUnavailable(Exception):
    """Redis did not answer. What was asked of it may or may not have happened."""


def _load_script(name: str) -> tuple[str, bytes]:
    """Returns a script's hash and its source, which begins with the library that it may use."""
    library = _LIBRARY[:1] if name.startswith("shared/") else _LIBRARY
    parts = b"".join((_LUA / f"lib/{part}.lua").read_bytes() for part in library)
    # Lua allows a function 200 locals, and the library takes most of those.
    source = b"%breturn (function()\n%bend)()" % (parts, (_LUA / f"{name}.lua").read_bytes())
    return hashlib.sha1(source, usedforsecurity=False).hexdigest(), source


class RedisClient:
    """`owner` names this process in Redis. A command has no lease, but can be sent answers."""

    def __init__(self, url: str, is_command: bool = False) -> None:
        self.owner = f"{REDIS_LAYOUT}-{secrets.token_hex(8)}" + "-command" * is_command
        self._pool = redis.ConnectionPool.from_url(
            url,
            protocol=2,
            decode_responses=True,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )
        self._idle: list[AbstractConnection] = []
        self._in_use = BoundedSemaphore(_MAX_CONNECTIONS)
        self._pipeline: list[tuple[Command, AsyncResult[Any]]] = []
        self._is_foreign = False  # While another release uses Redis, only `inspect` is sent.
        # They are read now, since an upgrade may replace the files under a running process.
        names = [str(path.relative_to(_LUA).with_suffix("")) for path in _LUA.rglob("*.lua")]
        self.scripts = {name: _load_script(name) for name in names if not name.startswith("lib/")}

    def run(self, script: str, *arguments: str | bytes | float) -> Any:
        sha, source = self.scripts[script]
        execute = self._execute if script == "inspect" else self.execute
        if script in _FOR_EACH_REQUEST and not self._is_foreign:
            execute = self._execute_with_others
        try:
            answer = execute("EVALSHA", sha, 0, *arguments)
        except redis.exceptions.NoScriptError:
            answer = execute("EVAL", source, 0, *arguments)
        if script == "inspect":
            self._is_foreign = answer == "foreign"
        return answer

    def execute(self, *command: str | bytes | float) -> Any:
        if self._is_foreign:
            raise QueueUnavailable("nodes of another release are using it")
        return self._execute(*command)

    def _execute(self, *command: str | bytes | float) -> Any:
        return _unless_failed(self._round_trip([command])[0])

    def _execute_with_others(self, *command: str | bytes | float) -> Any:
        """Commands that fall due in one turn of the event loop share a round trip. The first to
        come makes it for all."""
        if self._pipeline:
            answer: AsyncResult[Any] = AsyncResult()
            self._pipeline.append((command, answer))
            return _unless_failed(answer.get())
        self._pipeline = others = [(command, _NOBODY)]
        answers: list[Any] = []
        try:
            gevent.sleep(0)
            self._pipeline = []
            answers = self._round_trip([command for command, _ in others])
            return _unless_failed(answers[0])
        finally:
            if self._pipeline is others:
                self._pipeline = []
            for at, (_, answer) in enumerate(others[1:], 1):
                answer.set(answers[at] if answers else QueueUnavailable("the call was cut short"))

    def _round_trip(self, commands: list[Command]) -> list[Any]:
        if not self._in_use.acquire(timeout=2 * TIMEOUT_SECONDS):
            return [QueueUnavailable("every connection is busy") for _ in commands]
        connection = self._idle.pop() if self._idle else self.new()
        try:
            try:
                return _exchange(connection, commands)
            except redis.ConnectionError:  # closed while idle; no ticket is harmed by a repeat
                return _exchange(connection, commands)
        except redis.RedisError as error:
            if isinstance(error, redis.ResponseError):  # after a failover, all lead to a replica
                for stale in (connection, *self._idle):
                    stale.disconnect()  # type: ignore[no-untyped-call]
            return [QueueUnavailable(str(error)) for _ in commands]
        finally:
            self._idle.append(connection)  # redis-py has closed it if an answer is still due
            self._in_use.release()

    def new(self) -> AbstractConnection:
        connection: AbstractConnection = self._pool.connection_class(**self._pool.connection_kwargs)
        return connection


def _exchange(connection: Any, commands: Any) -> list[Any]:
    packed = b"".join(map(hiredis.pack_command, commands))
    connection.send_packed_command([packed], check_health=False)
    answers = []
    for _ in commands:
        try:
            answers.append(connection.read_response())
        except redis.exceptions.NoScriptError as error:
            answers.append(error)
    return answers


def _unless_failed(answer: Any) -> Any:
    if isinstance(answer, Exception):
        raise answer
    return answer
