"""Lets in those whom `sign_in` names, and suspends them when the provider no longer does."""

import base64
import contextlib
import hashlib
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import orjson
from cryptography.fernet import Fernet, InvalidToken

from llm_server.config.live import LiveConfig
from llm_server.config.schema import SignInSettings
from llm_server.database import identities
from llm_server.database.connection import DatabaseError, DatabaseThread
from llm_server.database.identities import Identity
from llm_server.database.keys import Key
from llm_server.database.members import printable
from llm_server.errors import Forbidden
from llm_server.generation import Json
from llm_server.sign_in.errors import GrantRefused, ProviderDown

if TYPE_CHECKING:
    from llm_server.sign_in.providers import Provider

log = logging.getLogger(__name__)

CHECK_SECONDS = 2  # between looks for members who are due

_PER_LOOK = 20
_RETRY_SECONDS = 60
_UNCHECKED_SECONDS = 30 * 24 * 3600  # Someone who cannot be asked about must sign in this often.


def provider_of(settings: SignInSettings) -> "Provider":
    from llm_server.sign_in import providers  # Authlib would add to every process's memory.

    return providers.provider_of(settings)


def cipher_of(settings: SignInSettings) -> Fernet:
    """Its key comes from the config, so that the database and its backups open nothing alone."""
    key = hashlib.sha256(f"llm-server sign-in {settings.client_secret}".encode()).digest()
    return Fernet(base64.urlsafe_b64encode(key))


def tier_for(groups: list[str] | None, settings: SignInSettings) -> str | None:
    if groups is None:
        return None
    return next(
        (tier for group, tier in settings.tiers.items() if group in groups), settings.everyone
    )


class Membership:
    def __init__(
        self, config: LiveConfig, database: DatabaseThread, announce: Callable[[], object]
    ) -> None:
        self._config = config
        self._database = database
        self._announce = announce

    def admit(self, settings: SignInSettings, redirect_uri: str, code: str, begun: Json) -> Key:
        """Returns the member who has just signed in. Raises Forbidden, or as a Provider does."""
        person, tokens = provider_of(settings).finish(redirect_uri, code, begun)
        identity_id, now = identities.identity_id(settings.address, person.subject), time.time()
        if not (tier := tier_for(person.groups, settings)):
            if self._database.run(identities.refuse, identity_id):
                self._announce()
            where = (
                "in this community's Discord server"
                if person.groups is None
                else "in a role or group that may use this server"
            )
            raise Forbidden(f"You have signed in, but you are not {where}. Ask the admin.")
        seen = Identity(
            *(identity_id, settings.address, begun.get("member") or "", printable(person.name)),
            tier=tier,
            tokens=_sealed(tokens, settings),
            confirmed_at=now,
            check_at=now + settings.check_interval,
        )
        member = self._database.run(identities.sign_in, seen, settings.provider)
        self._announce()
        return member

    def check_due(self, pause: Callable[[float], object]) -> None:
        """`pause` has the whole cluster leave the provider alone for so many seconds."""
        if not (settings := self._config.settings.sign_in):
            return
        run, has_changed = self._database.run, False
        with contextlib.suppress(DatabaseError):
            for _ in range(_PER_LOOK):
                if not (
                    identity := run(identities.take_due, settings.address, settings.check_interval)
                ):
                    break
                try:
                    has_changed |= self._check(identity, settings)
                except ProviderDown as error:
                    log.warning("The sign-in provider could not check a member: %s.", error)
                    wait = error.retry_after or min(_RETRY_SECONDS, settings.check_interval)
                    run(identities.update_identity, identity, check_at=time.time() + wait)
                    pause(min(wait, _RETRY_SECONDS))
                    break
        if has_changed:
            self._announce()

    def _check(self, identity: Identity, settings: SignInSettings) -> bool:
        """Returns whether the member has changed."""
        provider, tokens = provider_of(settings), _opened(identity.tokens, settings)
        try:
            if "refresh_token" in tokens and _wants_refresh(tokens, settings):
                tokens = provider.refresh(tokens)  # The old one is spent, so this is kept at once.
                self._database.run(
                    identities.update_identity, identity, tokens=_sealed(tokens, settings)
                )
            if not tokens:
                raise GrantRefused
            tier = tier_for(provider.groups(tokens), settings)
        except GrantRefused:
            # Whoever has withdrawn our access could leave unseen, so they must sign in again.
            has_grace = time.time() - identity.confirmed_at < _UNCHECKED_SECONDS
            if "refresh_token" not in tokens and has_grace:
                return False
            tier = None
        if has_changed := self._database.run(identities.note_tier, identity, tier):
            log.info("Member %s %s.", identity.member, f"is now in {tier}" if tier else "has left")
        return has_changed


def _wants_refresh(tokens: Json, settings: SignInSettings) -> bool:
    """Discord's tokens last a week. Others may bring new groups only with a new token."""
    return settings.provider != "discord" or tokens.get("expires_at", 0) < time.time() + 24 * 3600


def _sealed(tokens: Json, settings: SignInSettings) -> str:
    return cipher_of(settings).encrypt(orjson.dumps(tokens)).decode()


def _opened(sealed: str, settings: SignInSettings) -> Json:
    """Returns no tokens if the client's secret has changed since."""
    try:
        return dict(orjson.loads(cipher_of(settings).decrypt(sealed)))
    except InvalidToken:
        return {}
