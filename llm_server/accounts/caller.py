"""Who sent a request, and what their tier gives them."""

import hashlib
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from llm_server.config.schema import Settings, TierSettings
from llm_server.database.keys import KEYLESS_PRIORITY, Key
from llm_server.database.usage import ADDRESS_MARK, day_of
from llm_server.errors import Forbidden, InvalidRequest
from llm_server.util.redaction import digest

if TYPE_CHECKING:  # Commands use this module, and must not import ssl before gevent has patched it.
    from llm_server.cluster.backend import Backend

ANONYMOUS = "anonymous"  # the tier of callers without a key
NO_TIER = TierSettings()


@dataclass(slots=True)
class Caller:
    address: str
    network: str  # what shares one limit: the address, or an IPv6 address's /64
    key: Key | None = None  # with its tier's limits wherever it has none of its own
    tier: TierSettings = field(default_factory=lambda: NO_TIER)
    user: str = ""  # one of several behind the key
    is_local: bool = False  # it is known to be on this machine or on a private network
    has_damaged_key: bool = False  # it sent what looks like one of our keys, and is none

    @property
    def forbids_logging(self) -> bool:
        """A damaged key may be that of a member whose text is not to be stored."""
        return self.key.no_log if self.key else self.has_damaged_key

    @property
    def client(self) -> str:
        return self.key.member if self.key else self.network

    @property
    def account(self) -> str:
        """The account whose quota is charged. It is empty if this caller has no quota."""
        if self.key:
            return self.key.member
        has_quota = self.tier.daily_tokens is not None or self.tier.requests_per_minute is not None
        return ADDRESS_MARK + self.network if has_quota else ""

    @property
    def key_account(self) -> str:
        """A further key is counted on its own too, since it may have limits of its own."""
        return self.key.id if self.key and not self.key.is_first else ""

    @property
    def accounts(self) -> list[str]:
        return list(filter(None, (self.account, self.key_account)))

    @property
    def priority(self) -> int:
        if self.key:
            return max(self.key.priority, (self.key.own and self.key.own.priority) or 0)
        return KEYLESS_PRIORITY if self.tier.priority is None else self.tier.priority

    @property
    def model_lists(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """A model must be in the key's own list and in its member's. An empty list has all."""
        own = self.key.own.models if self.key and self.key.own else ()
        return own, self.key.models if self.key else self.tier.models

    @property
    def models(self) -> tuple[str, ...]:
        return self.model_lists[0] or self.model_lists[1]

    @property
    def tier_name(self) -> str:
        return (self.key.tier or "") if self.key else ANONYMOUS

    def lends(self, backend: "Backend") -> bool:
        return self.key is not None and self.key.member == backend.lender_member

    def is_free_on(self, backend: "Backend") -> bool:
        """A key with limits of its own may be in other hands, so those limits hold everywhere."""
        return self.lends(backend) and not (self.key and self.key.own)

    def within_context(self, size: int | None) -> int | None:
        return min(filter(None, (size, self.tier.max_context)), default=None)

    def within_length(self, tokens: int) -> int:
        return min(tokens, self.tier.max_new_tokens or tokens)

    def scope(self, genkey: str) -> str:
        """Genkeys are guessable and collide, so each caller has its own."""
        return digest(f"{self.address} {self.key and self.key.id} {genkey}")


_LIMITS = ("daily_tokens", "requests_per_minute", "simultaneous")


def in_force(key: Key, settings: Settings) -> Key:
    """Returns the key, with its tier's limits wherever it has none of its own."""
    if not (tier := settings.tiers.get(key.tier or "")):
        return key
    limits = {name: getattr(tier, name) for name in _LIMITS if getattr(key, name) is None}
    priority = key.priority if key.has_own_priority or tier.priority is None else tier.priority
    return replace(key, priority=priority, models=key.models or tier.models, **limits)


def assign(caller: Caller, key: Key | None, settings: Settings) -> None:
    caller.key = key and in_force(key, settings)
    caller.tier = settings.tiers.get(caller.tier_name, NO_TIER)


def check_tier(key: Key | None, settings: Settings) -> None:
    """Refuses a key whose tier has left the config, since it would otherwise have no limits."""
    if key and key.tier and key.tier not in settings.tiers:
        message = f"This key's tier, {key.tier}, no longer exists. Ask the admin for another."
        raise Forbidden(message, code="unknown_tier")


def known_tier(name: str | None, settings: Settings) -> None:
    if name and name not in settings.tiers:
        known = ", ".join(tier for tier in settings.tiers if tier != ANONYMOUS) or "none"
        raise InvalidRequest(f"The config has no tier {name}. It has: {known}.", field="tier")


OTHERS = "(others)"

_MAX_LENGTH = 64
_MAX_FOR_A_KEY = 500  # in a day; further ones take their turns, and are counted, together


class Users:
    def __init__(self) -> None:
        self._day = ""
        self._seen: dict[str, set[str]] = defaultdict(set)

    def name_of(self, key_id: str, told: str, salt: str = "") -> str:
        """With a `salt`, only a hash is kept. The key is the salt, so the log reveals nobody."""
        if not (name := told.strip()):
            return ""
        if salt or len(name) > _MAX_LENGTH or not name.isprintable():
            hashed = hashlib.sha256(f"{salt} {name}".encode(errors="replace")).hexdigest()[:16]
            is_hidden = salt or not name.isprintable()
            name = hashed if is_hidden else f"{name[: _MAX_LENGTH - 17]}~{hashed}"
        if self._day != (today := day_of(time.time())):
            self._day, self._seen = today, defaultdict(set)
        seen = self._seen[key_id]
        if len(seen) < _MAX_FOR_A_KEY:
            seen.add(name)
        return name if name in seen else OTHERS
