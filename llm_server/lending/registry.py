"""The lent GPUs of the whole cluster: the source from which each process gets them as backends."""

import contextlib

import orjson
from gevent.lock import Semaphore

from llm_server.accounts.access_cache import AccessCache
from llm_server.accounts.caller import NO_TIER, in_force
from llm_server.accounts.routing import has_consented
from llm_server.cluster.capabilities import Capabilities, spellings
from llm_server.cluster.cluster import Cluster
from llm_server.cluster.model import Model
from llm_server.database.keys import Key
from llm_server.lending.backend import LentBackend, LoanEntry
from llm_server.lending.protocol import LentModel, Loan
from llm_server.lending.relay import Relay
from llm_server.llm.listing import kind_by_name
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.messaging import Messaging
from llm_server.queue.shared_store import SharedStore

_NO_AUDIENCE = (
    "has nobody to serve: no other member has agreed that lenders may read their prompts. "
    "The admin records that with `token edit NAME --lent`, or with `lent: true` in a tier"
)
_MAX_GAIN = 2  # times our own largest context


class LenderRegistry:
    def __init__(
        self, store: SharedStore, messaging: Messaging, cluster: Cluster, access: AccessCache
    ) -> None:
        self.relay = Relay(messaging)
        self.backends: dict[str, LentBackend] = {}
        self.store = store
        self._cluster = cluster
        self._access = access
        self._following = Semaphore()

    def follow(self) -> None:
        """Reads the loans from Redis. Without Redis nothing is granted, so stale ones do no
        harm."""
        with self._following, contextlib.suppress(QueueUnavailable):
            entries = [
                LoanEntry.model_validate(orjson.loads(text) | {"is_connected": is_connected})
                for text, is_connected in self.store.loans()
            ]
            if entries or self.backends:
                self._adopt(entries)
        self.relay.check()

    def _adopt(self, entries: list[LoanEntry]) -> None:
        found = {}
        for entry in entries:
            key = self.lending_key(entry.key_id)
            if key and (allowed := self.allowed(key, entry.loan)):
                backend = self.backends.get(entry.backend_id) or LentBackend(entry, self.relay)
                backend.follow(entry, allowed, key.name)
                backend.set_notice(None if self._has_audience(key) else _NO_AUDIENCE)
                found[backend.id] = backend
        self.backends = found
        self._cluster.set_lent(found)

    def _has_audience(self, lender: Key) -> bool:
        tiers = self._cluster.settings.tiers
        others = (key for key in self._access.consenting if key.member != lender.member)
        return any(tier.lent for tier in tiers.values()) or any(
            key.state == "active" and has_consented(key, tiers.get(key.tier or "", NO_TIER))
            for key in others
        )

    def lending_key(self, key_id: str) -> Key | None:
        key = self._access.key_by_id(key_id)
        may_lend = key and key.lender and key.state == "active"
        return in_force(key, self._cluster.settings) if key and may_lend else None

    def allowed(self, key: Key, loan: Loan) -> dict[str, Capabilities]:
        """Returns the models that the key names, or if it names none, those that we serve too."""
        capabilities = {}
        for lent, its in loan.models.items():
            ours = self._cluster.find(lent)
            if name := self._public_name(key, lent, ours):
                context = _context(its, ours)
                capabilities[name] = Capabilities(lent, context, frozenset(its.lacks), "chat")
        return capabilities

    def lendable(self, key: Key) -> list[str]:
        return list(key.models) or [
            model.name for model in self._cluster.of_kind("chat") if _is_ours(model)
        ]

    def _public_name(self, key: Key, lent: str, ours: Model | None) -> str | None:
        if (ours.kind if ours else kind_by_name(lent)) != "chat" or (ours and ours.base):
            return None
        if not key.models:
            return ours.name if ours and _is_ours(ours) else None
        if ours:
            return ours.name if ours in map(self._cluster.find, key.models) else None
        return next((name for name in key.models if name in spellings(lent)), None)


def _is_ours(model: Model) -> bool:
    return bool(model.trusts - {"lent"}) and not model.base


def _context(lent: LentModel, ours: Model | None) -> int | None:
    """Caps a lender's context, since clients fill whatever is advertised."""
    own = list(map(ours.capabilities_of, ours.own.backends)) if ours else []
    if not own:
        return lent.context
    largest = max((served.context for served in own if served.context), default=None)
    return largest and min(lent.context or largest, _MAX_GAIN * largest)
