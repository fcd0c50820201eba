"""A process's own channel of Redis's pub/sub."""

from typing import Any

import redis

from llm_server.queue.connection import TIMEOUT_SECONDS, Connections, QueueUnavailable


class Subscription:
    def __init__(self, connections: Connections, channel: str) -> None:
        self._connections = connections
        self._channel = channel
        self._connection: Any = None

    def next(self) -> str | None:
        """Waits a little while. After QueueUnavailable, messages may have been lost."""
        try:
            if self._connection is None:
                self._connection = self._connections.new()
                self._connection.send_command("SUBSCRIBE", self._channel)
            elif not self._connection.can_read(timeout=TIMEOUT_SECONDS):
                self._connection.send_command("PING")  # or a dead connection would seem quiet
            kind, *rest = self._connection.read_response()
        except redis.RedisError as error:
            self._connection.disconnect()
            self._connection = None
            raise QueueUnavailable(str(error)) from None
        return rest[-1] if kind == "message" else None
