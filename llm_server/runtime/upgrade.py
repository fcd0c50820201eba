"""Migrates the database as a server starts, and names the changes that concern this server."""

import contextlib
import logging
from collections.abc import Iterator

from llm_server.accounts.addresses import PRIVATE_NETWORKS, is_within, parse_address
from llm_server.accounts.caller import ANONYMOUS
from llm_server.cluster.model_cache import ModelCache
from llm_server.config.schema import Settings
from llm_server.database.browsing import recent_callers
from llm_server.database.connection import Database
from llm_server.database.keys import load_keys
from llm_server.database.migrations import upgrade_database
from llm_server.llm.listing import kind_by_name

log = logging.getLogger(__name__)


def upgrade(settings: Settings) -> None:
    earlier = upgrade_database(settings)
    if earlier and earlier < "0004":
        with contextlib.closing(Database(settings)) as database:
            for note in _safer_defaults(database, settings):
                log.warning("Since this upgrade, %s", note)
        log.info("CHANGELOG.md lists all that has changed.")


def _safer_defaults(database: Database, settings: Settings) -> Iterator[str]:
    callers, keys = database.run(recent_callers), database.run(load_keys).values()
    keyless = [caller for caller in callers if not caller.key_id]
    if settings.auth_required is None:
        is_exposed = settings.public_url or _is_public(settings.host)
        has_strangers = any(_is_public(caller.address) for caller in keyless)
        if ANONYMOUS not in settings.tiers and (is_exposed or has_strangers):
            yield (
                "callers from the internet need a key. To serve them without one, set "
                "`auth_required: false`, or give them limits in the tier `anonymous`."
            )
        if origins := sorted({caller.origin for caller in keyless if caller.origin}):
            yield (
                "a web page needs a key unless it is our own, a local one or in `allowed_origins`. "
                f"These have called without one: {', '.join(origins[:10])}."
            )
    has_lenders = any(key.lender and key.state == "active" for key in keys)
    if has_lenders and not any(tier.lent for tier in settings.tiers.values()):
        yield (
            "lent GPUs serve only members who have agreed. Record that with "
            "`token edit NAME --lent`, or write `lent: true` in a tier."
        )
    clients = {caller.key_id or caller.address for caller in callers}
    if not settings.share_prompt_cache and len(clients) > 1:
        yield "members do not share vLLM's or SGLang's cache. `share_prompt_cache: true` lets them."
    if settings.openai_moderation_enabled and settings.openai_moderation_action == "block":
        yield (
            "requests get a 503 while the moderation service is down. "
            "`openai_moderation_action: steer` serves them."
        )
    if any(tier.max_context for tier in settings.tiers.values()):
        yield "a tier's `max_context` holds for embeddings and rerank too."
    yield from _about_models(settings)


def _about_models(settings: Settings) -> Iterator[str]:
    seen = ModelCache.of(settings.data_dir).content
    if sum(kind_by_name(name) == "chat" for name in seen.served) > 1:
        yield "an unknown model's name gets a 404, not the default. A model's `aliases` add names."
    for entry in settings.cluster:
        may_be_hosted = entry.api_key and entry.mode in (None, "openai") and not entry.model
        if may_be_hosted and len(seen.capabilities.get(entry.id, ())) > 1:
            yield f"{entry.address}, if it is a hosted API, publishes only what `model` names."


def _is_public(text: str) -> bool:
    found = parse_address(text)
    return bool(found and not is_within(found[0], PRIVATE_NETWORKS))
