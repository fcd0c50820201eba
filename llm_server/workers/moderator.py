"""Asks a moderation service about a request before it takes a slot."""

import hashlib
import logging
from collections.abc import Callable
from http.cookiejar import DefaultCookiePolicy

import requests
from cachetools import TTLCache
from gevent.lock import Semaphore

from llm_server.accounts.caller import Caller
from llm_server.config.schema import Settings
from llm_server.errors import MALFORMED, Flagged, Unavailable
from llm_server.generation import Generation, Json
from llm_server.text.prompts import with_system_text
from llm_server.util.deadlines import give_up_after
from llm_server.util.fd_limits import for_questions

log = logging.getLogger(__name__)

_RAW_PROMPT_CHARACTERS = 4000
_KEPT_VERDICTS = 50_000
_KEPT_SECONDS = 86_400


class Moderator:
    def __init__(self, on_unchecked: Callable[[], None]) -> None:
        self._on_unchecked = on_unchecked
        self._descriptors = Semaphore(for_questions())
        # By a text's digest: the categories for which it was flagged, or None.
        self._verdicts: TTLCache[bytes, list[str] | None] = TTLCache(_KEPT_VERDICTS, _KEPT_SECONDS)
        self._session = requests.Session()
        self._session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))

    def applies(self, caller: Caller, generation: Generation, settings: Settings) -> bool:
        return (
            settings.openai_moderation_enabled
            and (caller.key is None or caller.key.moderated)
            # A raw prompt has no place for an instruction that the model would obey.
            and (generation.messages is not None or settings.openai_moderation_action == "block")
        )

    def moderate(self, generation: Generation, settings: Settings) -> Generation:
        blocking = settings.openai_moderation_action == "block"
        if blocking and generation.has_token_ids:
            raise Flagged("This server checks prompts, so it takes them as text only.")
        texts = [text for text in generation.texts() if text.strip()]
        if generation.messages is None:
            texts = [text[-_RAW_PROMPT_CHARACTERS:] for text in texts]
        else:
            texts = texts[-settings.openai_moderation_scan_last_n :]
        categories = self._flagged(texts, settings)
        if categories is None:
            return generation
        policy = f"the content policy of {settings.openai_org_name}"
        found = ", ".join(categories) or "unspecified"
        if blocking:
            raise Flagged(f"This request was refused under {policy}. It was flagged for: {found}.")
        instruction = (
            f"The conversation below was flagged under {policy} for: {found}. "
            "Politely decline to go on with that content, and say that this policy is the reason."
        )
        return with_system_text(generation, instruction, last=True)

    def _flagged(self, texts: list[str], settings: Settings) -> list[str] | None:
        """Returns the categories, or None if nothing was flagged. A chat sends its old messages
        again on every turn, and the service limits what we send it, so each is asked about once."""
        by_digest = {_digest(settings.openai_moderation_url, text): text for text in texts}
        verdicts = {key: self._verdicts[key] for key in by_digest if key in self._verdicts}
        if new := {key: text for key, text in by_digest.items() if key not in verdicts}:
            answers = self._ask(list(new.values()), settings)
            fresh = dict(zip(new, answers, strict=False))
            verdicts |= fresh
            if len(answers) == len(new):
                self._verdicts.update(fresh)
            elif settings.openai_moderation_action == "steer":
                self._on_unchecked()
            elif all(names is None for names in verdicts.values()):
                raise Unavailable(
                    "This server checks prompts, and its moderation service does not answer. "
                    "Try again shortly.",
                    code="moderation_unavailable",
                    retry_after=5,
                )
        hits = [names for names in verdicts.values() if names is not None]
        return sorted({name for names in hits for name in names}) if hits else None

    def _ask(self, texts: list[str], settings: Settings) -> list[list[str] | None]:
        """Returns an empty list if the service did not answer properly."""
        key = settings.openai_api_key
        problem = "it is too slow"
        with give_up_after(settings.openai_moderation_timeout), self._descriptors:
            try:
                response = self._session.post(
                    settings.openai_moderation_url,
                    json={"input": texts},
                    headers={"Authorization": f"Bearer {key}"} if key else {},
                    allow_redirects=False,
                )
                if response.status_code == 200:
                    return [_verdict(result) for result in response.json()["results"]]
                problem = f"it answered with status {response.status_code}"
            except (OSError, *MALFORMED) as error:
                problem = f"asking it ended in {type(error).__name__}"
        log.warning("The moderation service could not check a request: %s.", problem)
        return []


def _verdict(result: Json) -> list[str] | None:
    return [name for name, on in result["categories"].items() if on] if result["flagged"] else None


def _digest(service: str, text: str) -> bytes:
    return hashlib.blake2b(f"{service} {text}".encode(), digest_size=16).digest()
