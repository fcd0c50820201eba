"""The lent GPUs of the whole cluster: the source from which each process gets them as backends."""

import contextlib

import orjson
from gevent.lock import Semaphore

from llm_server.accounts.access_cache import AccessCache
from llm_server.accounts.caller import NO_TIER
from llm_server.accounts.routing import has_consented
from llm_server.accounts.tiers import in_force
from llm_server.cluster.capabilities import Capabilities, spellings
from llm_server.cluster.cluster import Cluster
from llm_server.cluster.model import Model
from llm_server.database.keys import Key
from llm_server.lending.backend import LentBackend, LoanEntry
from llm_server.lending.protocol import LentModel, Loan
from llm_server.lending.relay import Relay
from llm_server.llm.kinds import kind_by_name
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
        """Without Redis nothing new is known, and nothing is granted either."""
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
            if (key := self.lending_key(entry.key_id)) and (
                allowed := self.allowed(key, entry.loan)
            ):
                backend = self.backends.get(entry.backend_id) or LentBackend(entry, self.relay)
                backend.follow(entry, allowed, key.name)
                backend.set_notice(None if self._has_audience(key) else _NO_AUDIENCE)
                found[backend.id] = backend
        self.backends = found
        self._cluster.set_lent(found)

    def _has_audience(self, lender: Key) -> bool:
        tiers = self._cluster.settings.tiers
        others = (it for it in self._access.consenting if it.id != lender.id)
        return any(tier.lent for tier in tiers.values()) or any(
            it.state == "active" and has_consented(it, tiers.get(it.tier or "", NO_TIER))
            for it in others
        )

    def lending_key(self, key_id: str) -> Key | None:
        key = self._access.key_by_id(key_id)
        may_lend = key and key.lender and key.state == "active"
        return in_force(key, self._cluster.settings) if key and may_lend else None

    def allowed(self, key: Key, loan: Loan) -> dict[str, Capabilities]:
        """By public name: those that the key names, or with no list, those that we serve."""
        capabilities = {}
        for lent, its in loan.models.items():
            ours = self._cluster.find(lent)
            if name := self._public_name(key, lent, ours):
                capabilities[name] = Capabilities(
                    lent, _context(its, ours), frozenset(its.lacks), "chat"
                )
        return capabilities

    def lendable(self, key: Key) -> list[str]:
        return list(key.models) or [it.name for it in self._cluster.of_kind("chat") if _is_ours(it)]

    def _public_name(self, key: Key, lent: str, ours: Model | None) -> str | None:
        if (ours.kind if ours else kind_by_name(lent)) != "chat":
            return None
        if not key.models:
            return ours.name if ours and _is_ours(ours) else None
        if ours:
            return ours.name if ours in map(self._cluster.find, key.models) else None
        return next((name for name in key.models if name in spellings(lent)), None)


def _is_ours(model: Model) -> bool:
    return bool(model.trusts - {"lent"})


def _context(lent: LentModel, ours: Model | None) -> int | None:
    """Members' clients fill whatever is advertised, and then only this lender could serve them."""
    own = (
        [ours.capabilities_of(it).context for it in ours.backends if it.trust == "own"]
        if ours
        else []
    )
    if not own:
        return lent.context
    largest = max(filter(None, own), default=None)
    return largest and min(lent.context or largest, _MAX_GAIN * largest)
