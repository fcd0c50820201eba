"""Checks an admin's key, and limits how fast anyone may guess at one."""

from flask import current_app, request

from llm_server.database.keys import Key, may_administer
from llm_server.errors import TooManyRequests, Unauthorized
from llm_server.queue.connection import QueueUnavailable
from llm_server.routes.http.callers import addresses
from llm_server.routes.http.context import services
from llm_server.workers.dispatcher import queue_unavailable

_ATTEMPTS_PER_MINUTE = 10
_MAX_REMEMBERED = 1000


def admin_key(secret: str) -> Key:
    """Past the limit a right key is refused like a wrong one, or guessing could go on. A key that
    this process has already accepted from the same address is no guess, and is not counted."""
    if not secret:
        raise Unauthorized("An admin key is required, and it is missing.", code="missing_api_key")
    network = addresses().caller(request.environ, services().settings).network
    accepted: set[tuple[str, str]] = current_app.extensions.setdefault("llm_server.admins", set())
    key = services().access.find_key(secret)
    if not key or (network, key.id) not in accepted:
        count_attempt("admin", _ATTEMPTS_PER_MINUTE)
    if not key or not may_administer(key):
        raise Unauthorized("This is not an active admin key.")
    if len(accepted) >= _MAX_REMEMBERED:
        accepted.clear()
    accepted.add((network, key.id))
    return key


def count_attempt(what: str, per_minute: int, whose: str = "") -> None:
    """Counts them for the visitor's address, unless `whose` names someone else."""
    whose = whose or addresses().caller(request.environ, services().settings).network
    try:
        wait = services().store.throttle(f"{what}:{whose}", per_minute, 60)
    except QueueUnavailable:
        raise queue_unavailable() from None
    if wait:
        counted = "attempts to sign in" if what in ("admin", "login") else what
        message = f"Too many {counted}. Try again in {wait} s."
        raise TooManyRequests(message, limit=per_minute, retry_after=wait)
