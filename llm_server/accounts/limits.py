"""A caller's limits, and the refusal for each."""

import time

from llm_server.accounts.caller import NO_TIER, Caller
from llm_server.config.schema import Settings
from llm_server.database.usage import DAY
from llm_server.errors import Forbidden, ServerError, TooManyRequests, Unavailable
from llm_server.queue.priority_queue import AdmitResult
from llm_server.queue.ticket import UNLIMITED, Limits

_MAX_GUESS_SECONDS = 30
_SIMULTANEOUS_PER_KEY = 32  # An agent runs several sub-agents at once.


def _holder_of(caller: Caller, settings: Settings) -> str:
    """Returns whose limit of simultaneous requests applies. A key with its own limit, or with none,
    must not use up that of others at its address."""
    key = caller.key
    is_by_address = "simultaneous_requests_per_ip" in settings.model_fields_set
    if key and (key.simultaneous is not None or key.priority == 0 or not is_by_address):
        return key.member
    return caller.network


def limits_of(caller: Caller, settings: Settings) -> Limits:
    limits = Limits(settings.max_queue_length, settings.simultaneous_requests_per_ip)
    limits.holder = _holder_of(caller, settings)
    if key := caller.key:
        if limits.holder == key.member:
            usual = UNLIMITED if key.priority == 0 else _SIMULTANEOUS_PER_KEY
            limits.held = usual if key.simultaneous is None else key.simultaneous
        limits.uses = _or_unlimited(key.max_uses)
        limits.daily_tokens = _or_unlimited(key.daily_tokens)
        limits.per_minute = _or_unlimited(key.requests_per_minute)
        if own := key.own:
            counts = (own.simultaneous, own.max_uses, own.daily_tokens, own.requests_per_minute)
            held, uses, daily_tokens, per_minute = map(_or_unlimited, counts)
            limits.of_key = Limits(0, held, uses, daily_tokens, per_minute, holder=key.id)
    elif (tier := caller.tier) is not NO_TIER:
        limits.held = limits.held if tier.simultaneous is None else tier.simultaneous
        limits.daily_tokens = _or_unlimited(tier.daily_tokens)
        limits.per_minute = _or_unlimited(tier.requests_per_minute)
    return limits


def _or_unlimited(limit: int | None) -> int:
    return UNLIMITED if limit is None else limit


def too_many_at_once(limits: Limits, retry_after: float, caller: Caller | None) -> TooManyRequests:
    whose = "this key" if caller and limits.holder != caller.network else "your address"
    message = (
        f"Too many requests at once: your limit is {limits.held}, for {whose}. Let one finish."
    )
    return TooManyRequests(message, limit=limits.held, retry_after=retry_after)


def refusal(
    result: AdmitResult,
    limits: Limits,
    next_end: float,
    next_place: float,
    caller: Caller | None = None,
) -> ServerError:
    """`next_end` and `next_place` are the seconds until one of the caller's requests should end,
    and until the queue should move."""
    who = "Your address" if caller and not caller.key else "This key"
    name = result.name.removeprefix("key:")
    if name != result.name and limits.of_key:
        limits = limits.of_key
    elif caller and caller.key_account:
        who = "Your account"
    match name:
        case "held":
            return too_many_at_once(limits, next_end, caller)
        case "per_minute":
            return TooManyRequests(
                f"{who}'s limit is {limits.per_minute} requests a minute. "
                f"It renews in {result.detail} s.",
                limit=limits.per_minute,
                retry_after=result.detail,
            )
        case "set_aside":
            return TooManyRequests(
                f"{who} has {limits.daily_tokens} tokens a day, and the rest of them is reserved "
                "for its requests in progress. Let one finish, or ask for shorter replies.",
                limit=limits.daily_tokens,
                retry_after=min(next_end, _MAX_GUESS_SECONDS),
            )
        case "daily_tokens":
            return TooManyRequests(
                f"{who} has spent its budget of {limits.daily_tokens} tokens a day. "
                "It renews at midnight UTC.",
                limit=limits.daily_tokens,
                retry_after=DAY - time.time() % DAY,
            )
        case "uses":
            message = f"{who} is spent: its quota of {limits.uses} uses is used up."
            return Forbidden(f"{message} That does not renew.", code="insufficient_quota")
        case _:
            return Unavailable(
                "The queue is full. Try again shortly.", code="queue_full", retry_after=next_place
            )
