"""Messages between processes: an inbox for each, and pub/sub for what must not be stored."""

from typing import Any

import orjson
import redis

from llm_server.generation import Json
from llm_server.queue.connection import TIMEOUT_SECONDS, QueueUnavailable, RedisClient


class Messaging:
    """Every method may raise QueueUnavailable."""

    def __init__(self, client: RedisClient) -> None:
        self.owner = client.owner
        self._redis = client
        self._subscription: Any = None

    def post(self, message: Json, to: str = "") -> int:
        """Sends to one process's inbox, or to those of all others. Returns how many that is."""
        return int(self._redis.run("shared/post", self.owner, to, orjson.dumps(message)))

    def receive(self) -> Json | None:
        """Waits a little while for the next message in the inbox."""
        popped = self._redis.execute("BLPOP", f"llm:inbox:{self.owner}", int(TIMEOUT_SECONDS / 2))
        return orjson.loads(popped[1]) if popped else None

    def publish(self, owner: str, message: Json) -> bool:
        """Returns whether that process was listening."""
        return bool(self._redis.execute("PUBLISH", f"llm:relay:{owner}", orjson.dumps(message)))

    def next_published(self) -> Json | None:
        """Waits a little while. After QueueUnavailable, messages may have been lost."""
        try:
            if self._subscription is None:
                self._subscription = self._redis.new()
                self._subscription.send_command("SUBSCRIBE", f"llm:relay:{self.owner}")
            elif not self._subscription.can_read(timeout=TIMEOUT_SECONDS):
                self._subscription.send_command("PING")  # A dead connection would seem quiet.
            kind, *rest = self._subscription.read_response()
        except redis.RedisError as error:
            self._subscription.disconnect()
            self._subscription = None
            raise QueueUnavailable(str(error)) from None
        return orjson.loads(rest[-1]) if kind == "message" else None
