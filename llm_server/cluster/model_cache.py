"""Which models each backend served, and which are the defaults, kept over restarts.

Without it, a request for a model whose engine is down at the start would get another model.
"""

import contextlib
import os
from pathlib import Path

from pydantic import BaseModel

from llm_server.generation import Kind


class CachedModel(BaseModel):
    context: int | None = None
    kind: Kind | None = None


class CachedModels(BaseModel):
    defaults: dict[Kind, str] = {}
    capabilities: dict[str, dict[str, CachedModel]] = {}  # by backend and model
    embedders: list[str] = []  # every name that an embedding model has ever had here
    served: list[str] = []  # lent models too; for the commands, which ask no backend


class ModelCache:
    """This is only a cache, so a file that cannot be read or written is ignored."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self.content = CachedModels()
        with contextlib.suppress(OSError, ValueError):
            if path:
                self.content = CachedModels.model_validate_json(path.read_bytes())

    @classmethod
    def of(cls, data_dir: Path) -> "ModelCache":
        return cls(data_dir / "models.json")

    def keep(self, content: CachedModels) -> None:
        is_new, self.content = content != self.content, content
        with contextlib.suppress(OSError):
            if is_new and self._path:
                draft = self._path.with_suffix(f".{os.getpid()}")
                draft.write_text(content.model_dump_json(), encoding="utf-8")
                draft.replace(self._path)
