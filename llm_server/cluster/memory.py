"""Which models each backend served, and which is the default, kept over restarts.

Without it, a request for a model whose engine is down at the start would get another model.
"""

import contextlib
import os
from pathlib import Path

from pydantic import BaseModel


class Remembered(BaseModel):
    default: str = ""
    models: dict[str, list[str]] = {}  # by backend
    contexts: dict[str, dict[str, int]] = {}  # by backend and model

    def of(self, backend: str) -> tuple[list[str], dict[str, int]]:
        return self.models.get(backend, []), self.contexts.get(backend, {})


class Memory:
    """It is only a help, so a file that cannot be read or written is done without."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self.content = Remembered()
        with contextlib.suppress(OSError, ValueError):
            if path:
                self.content = Remembered.model_validate_json(path.read_bytes())

    def keep(self, content: Remembered) -> None:
        is_new, self.content = content != self.content, content
        with contextlib.suppress(OSError):
            if is_new and self._path:
                draft = self._path.with_suffix(f".{os.getpid()}")
                draft.write_text(content.model_dump_json(), encoding="utf-8")
                draft.replace(self._path)
