"""An in-memory copy of what requests need from SQL, so that none of them waits for it."""

import logging
import secrets
import time
from collections.abc import Callable
from typing import Any

from llm_server.accounts.access import revoked, suspended
from llm_server.accounts.addresses import parse_address
from llm_server.accounts.caller import Caller
from llm_server.cluster.cluster import Cluster
from llm_server.database.blocks import Block, load_blocks
from llm_server.database.budgets import taken_on
from llm_server.database.connection import DatabaseError, DatabaseThread
from llm_server.database.credits import Credit, credits_of
from llm_server.database.erasure import recent_erasures
from llm_server.database.keys import Key, KeyReader
from llm_server.database.switches import cluster_secret, load_drained, load_maintenance
from llm_server.database.usage import active_users, day_of
from llm_server.errors import CutOff, Forbidden, ServerError, Unavailable
from llm_server.util.redaction import digest

log = logging.getLogger(__name__)


class AccessCache:
    def __init__(self, database: DatabaseThread, cluster: Cluster) -> None:
        self.active_users: dict[str, int] = {}
        self.maintenance: str | None = None  # the admin's message, while it is on
        self.blocks: list[Block] = []
        self.lender_keys: list[Key] = []  # the keys that may lend
        self.credits: dict[str, Credit] = {}  # by member, for their `lend` commands
        self.consenting: list[Key] = []  # those whose members agree that lenders read their prompts
        self.secret = secrets.token_bytes(32)  # until the cluster's has been read
        self.version = 0  # It rises whenever the keys change.
        self.on_change: Callable[[], None] = lambda: None
        self._database = database
        self._cluster = cluster
        self._reader = KeyReader()
        self._erasures: dict[str, float] = {}
        self._keys: dict[str, Key] | None = None
        self._by_id: dict[str, Key] = {}
        self.is_cut_off = False

    def refresh(self) -> bool:
        """Returns whether the database could be read."""
        try:
            drained, self.active_users = self._database.run(self._read)
        except DatabaseError as error:
            if not self.is_cut_off:
                log.warning("Changes to keys cannot be read for now: %s", error.reason)
            self.is_cut_off = True
        else:
            self.is_cut_off = False
            self._cluster.set_drained(drained)
            self.on_change()
        return not self.is_cut_off

    def _read(self, sql: Any) -> tuple[dict[str, str], dict[str, int]]:
        """Runs on the database's thread, so that no reading can overtake a later one."""
        if (keys := self._reader.changed_keys(sql)) is not None:
            self._keys, self._by_id = keys, {key.id: key for key in keys.values()}
            self.version += 1
            self.lender_keys = [key for key in self._by_id.values() if key.lender]
            self._cluster.lendable = {name for key in self.lender_keys for name in key.models}
            self.consenting = [key for key in self._by_id.values() if key.lent]
            self.secret = cluster_secret(sql)
        self.maintenance, self.blocks = load_maintenance(sql), load_blocks(sql)
        self._erasures = recent_erasures(sql)
        self.credits = credits_of(sql) if self.lender_keys else {}
        if any(backend.trust == "paid" for backend in self._cluster.backends.values()):
            taken = taken_on(sql, day_of(time.time()))
            for backend in list(self._cluster.backends.values()):
                backend.taken_today = taken.get(backend.id[:255], 0)
        return load_drained(sql), active_users(sql)

    def why_barred(self, caller: Caller) -> ServerError | None:
        """Returns the error that ends this caller's running requests, if they are now barred."""
        if used := caller.key:
            key = self._by_id.get(used.id)
            if not key or key.revoked or key.rotated_at != used.rotated_at:
                return CutOff(revoked())
            if key.is_suspended:
                return CutOff(suspended(key))
        if block := self.block_of(caller.address):
            return CutOff(blocked(block.ends_at))
        return None

    def erased_at(self, owner: str) -> float:
        """Returns the time of the latest erasure that may have touched this member or address."""
        return max(self._erasures.get(owner, 0), self._erasures.get("#", 0))

    def block_of(self, address: str) -> Block | None:
        if not (self.blocks and (found := parse_address(address))):
            return None
        return next(
            (block for block in self.blocks if found[0] in block.network and block.is_in_force),
            None,
        )

    def check_maintenance(self, caller: Caller) -> None:
        if self.maintenance is not None and not (caller.key and caller.key.admin):
            raise Unavailable(self.maintenance, code="maintenance", retry_after=60)

    def key_by_id(self, key_id: str) -> Key | None:
        return self._by_id.get(key_id)

    def keys_of(self, member: str) -> list[Key]:
        return [key for key in self._by_id.values() if key.member == member and key.is_issued]

    def find_key(self, secret: str) -> Key | None:
        if self._keys is None:
            raise Unavailable("Keys cannot be checked: the database is away.", retry_after=5)
        return self._keys.get(digest(secret))


def blocked(until: float | None = None) -> Forbidden:
    end = time.strftime(" until %Y-%m-%d %H:%M UTC", time.gmtime(until)) if until else ""
    return Forbidden(f"Your address is blocked on this server{end}.", code="address_blocked")
