"""The lent GPUs of the whole cluster: the source from which each process gets them as backends."""

import contextlib
import time

import orjson
from gevent.lock import Semaphore

from llm_server.accounts.access_cache import AccessCache
from llm_server.accounts.caller import NO_TIER, in_force
from llm_server.accounts.routing import has_consented
from llm_server.cluster.backend import Backend
from llm_server.cluster.capabilities import Capabilities, spellings
from llm_server.cluster.cluster import Cluster
from llm_server.cluster.model import Model
from llm_server.database.credits import Credit
from llm_server.database.keys import Key
from llm_server.lending.backend import LentBackend, LoanEntry
from llm_server.lending.protocol import LASTING_SECONDS, LentModel, Loan
from llm_server.lending.relay import Relay
from llm_server.llm.listing import kind_by_name
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.messaging import Messaging
from llm_server.queue.shared_store import SharedStore, StoredLoan

_NO_AUDIENCE = (
    "has nobody to serve: no other member has agreed that lenders may read their prompts. "
    "The admin records that with `token edit NAME --lent`, or with `lent: true` in a tier"
)
_SET_ASIDE = (
    "is set aside, since {}. It is checked again every few minutes, and whenever it reconnects"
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
        self._lost_at: dict[str, float] = {}

    def follow(self) -> None:
        """Reads the loans from Redis. While it is away nothing is granted, so stale ones do no
        harm."""
        with self._following, contextlib.suppress(QueueUnavailable):
            if (loans := self.store.loans()) or self.backends:
                self._adopt(self._entries(loans))
        self.relay.check()

    def _entries(self, loans: list[StoredLoan]) -> list[LoanEntry]:
        """A Redis that has restarted lists no loan until its holder renews it, so those stay a
        while."""
        entries = [
            LoanEntry.model_validate(
                orjson.loads(loan.entry)
                | {
                    "is_connected": loan.is_connected,
                    "reputation": orjson.loads(loan.reputation or "{}"),
                }
            )
            for loan in loans
            if loan.entry
        ]
        connected = {name for name, backend in self.backends.items() if backend.entry.is_connected}
        now, lost = time.monotonic(), connected - {loan.backend for loan in loans}
        self._lost_at = {name: self._lost_at.get(name, now) for name in lost}
        awaited = (name for name, since in self._lost_at.items() if now - since < LASTING_SECONDS)
        return entries + [self.backends[name].entry for name in awaited]

    def _adopt(self, entries: list[LoanEntry]) -> None:
        found = {}
        for entry in entries:
            key = self.lending_key(entry.key_id)
            if key and (allowed := self.allowed(key, entry.loan)):
                backend = self.backends.get(entry.backend_id) or LentBackend(entry, self.relay)
                backend.follow(entry, allowed, key)
                backend.has_reference = any(map(self.reference_for, allowed))
                idle = None if key.trusted or self._has_audience(key) else _NO_AUDIENCE
                backend.set_notice(_SET_ASIDE.format(backend.fault) if backend.fault else idle)
                found[backend.id] = backend
        self.backends = found
        self._cluster.set_lent(found)

    def reference_for(self, name: str) -> Backend | None:
        """Returns one of our own backends that has this model, and need not unload another for
        it."""
        own = model.own.usable() if (model := self._cluster.models.get(name)) else []
        return next((it for it in own if not (it.may_have_to_load(name) and it.loaded)), None)

    def credit_of(self, key_id: str) -> Credit | None:
        key = self._access.key_by_id(key_id)
        return self._access.credits.get(key.member) if key else None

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
        """Returns the models that the key names, or if it names none, those that we serve too. A
        trusted key may also lend others, and models that do not chat."""
        capabilities = {}
        for lent, its in loan.models.items():
            ours = self._cluster.find(lent)
            is_chat = its.kind == (ours.kind if ours else kind_by_name(lent)) == "chat"
            if (is_chat or key.trusted) and (name := self._public_name(key, lent, ours)):
                context = its.context if key.trusted else _context(its, ours)
                capabilities[name] = Capabilities(lent, context, frozenset(its.lacks), its.kind)
        return capabilities

    def lendable(self, key: Key) -> list[str]:
        return list(key.models) or [
            model.name for model in self._cluster.of_kind("chat") if _is_ours(model)
        ]

    def _public_name(self, key: Key, lent: str, ours: Model | None) -> str | None:
        if ours and ours.base:
            return None
        if key.trusted and not key.models:
            return ours.name if ours else lent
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
