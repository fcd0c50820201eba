"""What a tier gives its keys."""

from dataclasses import replace

from llm_server.accounts.caller import ANONYMOUS, NO_TIER, Caller
from llm_server.config.schema import Settings
from llm_server.database.keys import Key
from llm_server.errors import Forbidden, InvalidRequest

_LIMITS = ("daily_tokens", "requests_per_minute", "simultaneous")


def in_force(key: Key, settings: Settings) -> Key:
    """The key, with its tier's limits wherever it has none of its own."""
    if not (tier := settings.tiers.get(key.tier or "")):
        return key
    limits = {name: getattr(tier, name) for name in _LIMITS if getattr(key, name) is None}
    priority = key.priority if key.has_own_priority or tier.priority is None else tier.priority
    return replace(key, priority=priority, models=key.models or tier.models, **limits)


def assign(caller: Caller, key: Key | None, settings: Settings) -> None:
    caller.key = key and in_force(key, settings)
    caller.tier = settings.tiers.get(caller.tier_name, NO_TIER)


def check_tier(key: Key | None, settings: Settings) -> None:
    """Serving it with no tier would lift its limits."""
    if key and key.tier and key.tier not in settings.tiers:
        message = f"This key's tier, {key.tier}, no longer exists. Ask the admin for another."
        raise Forbidden(message, code="unknown_tier")


def known_tier(name: str | None, settings: Settings) -> None:
    """For an admin who names one."""
    if name and name not in settings.tiers:
        known = ", ".join(it for it in settings.tiers if it != ANONYMOUS) or "none"
        raise InvalidRequest(f"The config has no tier {name}. It has: {known}.", field="tier")
