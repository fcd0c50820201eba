"""Asks a moderation service about a request before it takes a slot."""

import logging
from http.cookiejar import DefaultCookiePolicy

import requests

from llm_server.accounts.caller import Caller
from llm_server.config.schema import Settings
from llm_server.deadlines import give_up_after
from llm_server.errors import MALFORMED, Flagged
from llm_server.generation import Generation
from llm_server.text.prompts import with_system_text

log = logging.getLogger(__name__)

_RAW_PROMPT_CHARACTERS = 4000


class Moderator:
    def __init__(self) -> None:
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
        if blocking and generation.batch and not isinstance(generation.batch[0], str):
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
        """The categories, or None if nothing was flagged or the service could not say."""
        if not texts:
            return None
        key = settings.openai_api_key
        problem = "it is too slow"
        with give_up_after(settings.openai_moderation_timeout):
            try:
                response = self._session.post(
                    settings.openai_moderation_url,
                    json={"input": texts},
                    headers={"Authorization": f"Bearer {key}"} if key else {},
                    allow_redirects=False,
                )
                if response.status_code == 200:
                    hits = [result for result in response.json()["results"] if result["flagged"]]
                    names = {name for hit in hits for name, on in hit["categories"].items() if on}
                    return sorted(names) if hits else None
                problem = f"it answered with status {response.status_code}"
            except (OSError, *MALFORMED) as error:
                problem = f"asking it ended in {type(error).__name__}"
        log.warning("Serving a request without moderation: %s.", problem)
        return None
