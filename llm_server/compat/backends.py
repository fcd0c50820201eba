"""The released members by which each process judged a backend on its own."""

from dataclasses import replace
from typing import Any


class OldBackend:
    def note_success(self: Any, tokens: int, seconds: float) -> None:
        speed = tokens / max(seconds, 1e-3)
        blended = 0.8 * (self.tokens_per_second or speed) + 0.2 * speed
        self.standing = replace(self.standing, tokens_per_second=blended)

    def context_size(self: Any, model: str) -> Any:
        return self.offers[model].context if model in self.offers else self.settings.context_size

    def pardon(self: Any) -> None:
        self.resting = False


class OldBackendError:
    @property
    def worth_retrying(self: Any) -> bool:
        return self.status is None or not 400 <= self.status < 500
