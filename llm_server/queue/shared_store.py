"""What processes share through Redis beside the queue. The scripts are in lua/shared/."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import orjson

from llm_server.queue.connection import RedisClient

MAX_LOANS_PER_KEY = 16


class StoredLoan(NamedTuple):
    backend: str
    entry: str  # empty if it was withdrawn
    is_connected: bool
    reputation: str


class SharedStore:
    """Every method may raise QueueUnavailable."""

    def __init__(self, client: RedisClient) -> None:
        self._redis = client

    def put(self, name: str, value: bytes, seconds: float) -> None:
        self._redis.execute("SET", f"llm:shared:{name}", value, "PX", math.ceil(1000 * seconds))

    def get(self, name: str) -> str | None:
        return self._redis.execute("GET", f"llm:shared:{name}") or None

    def throttle(self, name: str, limit: int, window: int, uses: int = 1) -> int:
        """Counts the uses. Returns 0 if they are within the limit, else the seconds to wait."""
        return int(self._redis.run("shared/throttle", name, limit, window, uses))

    def alerts(self, alerts: Mapping[str, Sequence[object]]) -> list[str]:
        return list(self._redis.run("shared/alerts", orjson.dumps(alerts, default=list)))

    def remember_prompt(self, caller: str, hashes: list[str], entries: dict[str, str]) -> str:
        arguments = (caller, orjson.dumps(hashes), orjson.dumps(entries))
        return str(self._redis.run("shared/prompts", *arguments) or "")

    def add_members(self, name: str, members: Collection[str], seconds: int) -> None:
        self._redis.run("shared/add_members", name, seconds, orjson.dumps(list(members)))

    def members_of(self, name: str, among: list[str]) -> set[str]:
        found = self._redis.execute("SMISMEMBER", f"llm:shared:{name}", *among)
        return set(compress(among, found))

    def lend(self, backend: str, tunnel: str, entry: str, seconds: float, is_new: bool) -> bool:
        arguments = (backend, tunnel, entry, seconds, int(is_new), MAX_LOANS_PER_KEY)
        return bool(self._redis.run("shared/lend", *arguments))

    def loans(self) -> list[StoredLoan]:
        return [StoredLoan(*loan) for loan in self._redis.run("shared/loans")]
