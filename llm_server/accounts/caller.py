"""Who sent a request."""

from dataclasses import dataclass, field

from llm_server.config.schema import TierSettings
from llm_server.database.keys import KEYLESS_PRIORITY, Key
from llm_server.database.usage import ADDRESS_MARK
from llm_server.util.redaction import digest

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
        return self.key.id if self.key else self.network

    @property
    def account(self) -> str:
        """Whose quota its requests count against; empty if there is none to keep."""
        if self.key:
            return self.key.id
        has_quota = self.tier.daily_tokens is not None or self.tier.requests_per_minute is not None
        return ADDRESS_MARK + self.network if has_quota else ""

    @property
    def priority(self) -> int:
        if self.key:
            return self.key.priority
        return KEYLESS_PRIORITY if self.tier.priority is None else self.tier.priority

    @property
    def models(self) -> tuple[str, ...]:
        """Empty for all."""
        return self.key.models if self.key else self.tier.models

    @property
    def tier_name(self) -> str:
        return (self.key.tier or "") if self.key else ANONYMOUS

    def within_context(self, size: int | None) -> int | None:
        return min(filter(None, (size, self.tier.max_context)), default=None)

    def within_length(self, tokens: int) -> int:
        return min(tokens, self.tier.max_new_tokens or tokens)

    def scope(self, genkey: str) -> str:
        """Genkeys are guessable and collide, so each caller has its own."""
        return digest(f"{self.address} {self.key and self.key.id} {genkey}")
