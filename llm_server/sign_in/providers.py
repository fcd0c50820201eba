"""What Discord or an OpenID Connect provider says about a person.

Only this module imports Authlib, and only a server that has `sign_in` imports this module.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar, NamedTuple

import requests
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import BaseApp, OAuth2Mixin, OpenIDMixin
from authlib.integrations.requests_client import OAuth2Session
from joserfc.errors import JoseError

from llm_server.config.schema import SignInSettings
from llm_server.errors import MALFORMED
from llm_server.generation import Json
from llm_server.sign_in.errors import GrantRefused, ProviderDown

_TIMEOUT_SECONDS = 10
_UNKNOWN_GUILD, _UNKNOWN_MEMBER = 10004, 10007  # Discord's error codes


class Person(NamedTuple):
    subject: str
    name: str
    groups: list[str] | None  # None for someone who is not in the community


class _Client(OAuth2Mixin, OpenIDMixin, BaseApp):
    client_cls = OAuth2Session


class Provider(ABC):
    """Methods raise GrantRefused where the person's code or tokens are void, else ProviderDown."""

    needs_id_token: ClassVar[bool] = False

    def __init__(self, settings: SignInSettings, **addresses: str) -> None:
        self._settings = settings
        options = {"default_timeout": _TIMEOUT_SECONDS, "code_challenge_method": "S256"}
        self._client: Any = _Client(
            None,  # type: ignore[arg-type]
            client_id=settings.client_id,
            client_secret=settings.client_secret,
            client_kwargs=options,
            compliance_fix=_mind_statuses,
            **addresses,  # type: ignore[arg-type]
        )

    def begin(self, redirect_uri: str) -> Json:
        """Returns the `url` to send the person to, and what `finish` needs."""
        with _translated():
            return dict(self._client.create_authorization_url(redirect_uri, scope=self._scope()))

    def finish(self, redirect_uri: str, code: str, begun: Json) -> tuple[Person, Json]:
        """Returns the person, and the tokens with which to ask about them again."""
        with _translated():
            verifier = begun["code_verifier"]
            token = self._client.fetch_access_token(redirect_uri, code=code, code_verifier=verifier)
            if self.needs_id_token:
                token["claims"] = dict(self._client.parse_id_token(token, begun["nonce"]))
            return self._identify(token), _kept(token)

    def refresh(self, tokens: Json) -> Json:
        with _translated():
            metadata = self._client.load_server_metadata()
            with self._client._get_oauth_client() as session:
                session.update_token = None  # Our caller stores the new one.
                url = self._client.access_token_url or metadata["token_endpoint"]
                token = session.refresh_token(url, refresh_token=tokens["refresh_token"])
            if self.needs_id_token and "id_token" in token:
                token["claims"] = dict(
                    self._client.parse_refreshed_id_token(token, tokens["claims"])
                )
            return tokens | _kept(token)

    @abstractmethod
    def groups(self, tokens: Json) -> list[str] | None: ...

    @abstractmethod
    def _identify(self, token: Json) -> Person: ...

    @abstractmethod
    def _scope(self) -> str: ...


class Discord(Provider):
    def __init__(self, settings: SignInSettings) -> None:
        self._api = f"{settings.address}/api/v10"
        authorize_url = f"{settings.address}/oauth2/authorize"
        super().__init__(
            settings, authorize_url=authorize_url, access_token_url=f"{self._api}/oauth2/token"
        )

    def _scope(self) -> str:
        return "identify guilds.members.read"

    def _identify(self, token: Json) -> Person:
        user = _get(f"{self._api}/users/@me", token).json()
        return Person(
            str(user["id"]), user.get("global_name") or user["username"], self.groups(token)
        )

    def groups(self, tokens: Json) -> list[str] | None:
        guild = self._settings.guild
        with _translated():
            response = _get(f"{self._api}/users/@me/guilds/{guild}/member", tokens)
            member = response.json()
            if response.status_code == 404 and member["code"] in (_UNKNOWN_GUILD, _UNKNOWN_MEMBER):
                return None
            # The role @everyone has the guild's id, and is not listed.
            roles = [*map(str, member["roles"]), str(guild)]
            return None if member.get("pending") else roles


class OpenIdConnect(Provider):
    needs_id_token = True

    def __init__(self, settings: SignInSettings) -> None:
        super().__init__(
            settings, server_metadata_url=f"{settings.address}/.well-known/openid-configuration"
        )

    def _scope(self) -> str:
        offered = self._client.load_server_metadata().get("scopes_supported", ())
        extra = [
            scope for scope in (self._settings.groups_claim, "offline_access") if scope in offered
        ]
        return " ".join(["openid", "profile", *extra])

    def _identify(self, token: Json) -> Person:
        info = self._user_info(token)
        token["has_groups_in_info"] = self._groups_in(info) is not None
        claims = token["claims"] | info
        name = claims.get("preferred_username") or claims.get("name") or ""
        return Person(str(claims["sub"]), str(name), self._groups_in(claims) or [])

    def groups(self, tokens: Json) -> list[str] | None:
        """Some providers name the groups only in the ID token, and some leave out an empty list."""
        with _translated():
            found = self._groups_in(self._user_info(tokens))
            if found is None and not tokens.get("has_groups_in_info"):
                found = self._groups_in(tokens["claims"])
            return found or []

    def _user_info(self, tokens: Json) -> Json:
        if not (url := self._client.load_server_metadata().get("userinfo_endpoint")):
            return {}
        info = dict(_get(url, tokens).json())
        if info["sub"] != tokens["claims"]["sub"]:
            raise ProviderDown("it answered about another person")
        return info

    def _groups_in(self, claims: Json) -> list[str] | None:
        name = self._settings.groups_claim
        found: Any = claims
        for part in [name] if name in claims else name.split("."):
            found = found.get(part) if isinstance(found, dict) else None
        return (
            None if found is None else [found] if isinstance(found, str) else list(map(str, found))
        )


@cache
def _provider_of(settings: str) -> Provider:
    parsed = SignInSettings.model_validate_json(settings)
    return Discord(parsed) if parsed.provider == "discord" else OpenIdConnect(parsed)


def provider_of(settings: SignInSettings) -> Provider:
    """Each keeps its provider's addresses and signing keys, until the settings change."""
    return _provider_of(settings.model_dump_json())


def _kept(token: Json) -> Json:
    names = ("access_token", "refresh_token", "expires_at", "claims", "has_groups_in_info")
    return {name: token[name] for name in names if token.get(name)}


def _get(url: str, tokens: Json) -> requests.Response:
    headers = {"Authorization": f"Bearer {tokens['access_token']}"}
    response = requests.get(url, headers=headers, timeout=_TIMEOUT_SECONDS, allow_redirects=False)
    if response.status_code == 401:
        raise GrantRefused
    return _unless_busy(response)


def _mind_statuses(session: Any) -> None:
    for hook in ("access_token_response", "refresh_token_response"):
        session.register_compliance_hook(hook, _unless_busy)


def _unless_busy(response: requests.Response) -> requests.Response:
    if response.status_code == 429 or response.status_code >= 500:
        wait = response.headers.get("Retry-After", "").partition(".")[0]
        reason = f"it answered with status {response.status_code}"
        raise ProviderDown(reason, int(wait) + 1 if wait.isdecimal() else None)
    return response


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """Only an error's kind is passed on, since its text may hold a token."""
    try:
        yield
    except (AuthlibBaseError, JoseError) as error:
        if error.error == "invalid_grant":
            raise GrantRefused from None
        raise ProviderDown(f"signing in ended in {str(error.error)[:40]}") from None
    except (OSError, *MALFORMED) as error:
        raise ProviderDown(f"asking it ended in {type(error).__name__}") from None
