"""The settings in force, following edits to the file."""

import logging
import time
import zlib

from llm_server.config.loading import ConfigSource
from llm_server.config.schema import KEPT_AT_RELOAD, NEEDS_RESTART, Settings
from llm_server.errors import SetupError
from llm_server.generation import Json

log = logging.getLogger(__name__)

# An editor may be caught halfway through saving, and half a file can be valid YAML.
SETTLE_SECONDS = 2.0


class LiveConfig:
    def __init__(
        self, source: ConfigSource, content: bytes | None = None, kept: Json | None = None
    ) -> None:
        """At a reload, `content` is the file as it was checked, and `kept` what cannot change."""
        self.source = source
        self._judged: bytes | None = source.read() if content is None else content
        self._seen: bytes | None = self._judged
        self._seen_at = float("-inf")
        self.settings = source.load(self._judged)
        self.fingerprint = zlib.crc32(self._judged or b"")  # of the file that is in force
        if kept:
            running = Settings.model_validate(kept)
            self.settings = self.settings.model_copy(
                update={name: getattr(running, name) for name in kept}
            )

    def refresh(self, settle: float = SETTLE_SECONDS, *, quietly: bool = False) -> bool:
        """Adopts the file once it has stopped changing. Returns whether the settings changed."""
        try:
            content = self.source.read()
        except SetupError:
            content = None
        if content != self._seen:
            self._seen, self._seen_at = content, time.monotonic()
        if content == self._judged or time.monotonic() - self._seen_at < settle:
            return False
        self._judged = content
        try:
            new = self._successor(content)
        except SetupError as error:
            if not quietly:
                log.error("Keeping the old config: %s", str(error).replace("\n", "; "))
            return False
        fixed = {key: getattr(self.settings, key) for key in NEEDS_RESTART}
        self.settings = new.model_copy(update=fixed)
        self.fingerprint = zlib.crc32(content or b"")
        if not quietly:
            for key in (key for key, value in fixed.items() if getattr(new, key) != value):
                or_reload = "" if key in KEPT_AT_RELOAD else " or a reload"
                log.warning("The change to %s needs a restart%s.", key, or_reload)
            log.info("Applied the new config.")
        return True

    def _successor(self, content: bytes | None) -> Settings:
        if content is not None and not content.strip():
            raise SetupError(f"{self.source.path} is empty.")
        old, new = self.settings, self.source.load(content)
        if old.cluster and not new.cluster:
            raise SetupError(f"{self.source.path} names no backend, as if it were half saved.")
        return new
