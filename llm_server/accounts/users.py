"""The people behind one key, as the header that the key names tells them apart."""

import hashlib
import time
from collections import defaultdict

from llm_server.database.usage import day_of

OTHERS = "(others)"

_MAX_LENGTH = 64
_MAX_FOR_A_KEY = 500  # in a day; further ones take their turns, and are counted, together


class Users:
    def __init__(self) -> None:
        self._day = ""
        self._seen: dict[str, set[str]] = defaultdict(set)

    def name_of(self, key_id: str, told: str, salt: str = "") -> str:
        """With a `salt`, only a hash is kept. The key is the salt, so the log reveals nobody."""
        if not (name := told.strip()):
            return ""
        if salt or len(name) > _MAX_LENGTH or not name.isprintable():
            hashed = hashlib.sha256(f"{salt} {name}".encode(errors="replace")).hexdigest()[:16]
            name = (
                hashed if salt or not name.isprintable() else f"{name[: _MAX_LENGTH - 17]}~{hashed}"
            )
        if self._day != (today := day_of(time.time())):
            self._day, self._seen = today, defaultdict(set)
        seen = self._seen[key_id]
        if len(seen) < _MAX_FOR_A_KEY:
            seen.add(name)
        return name if name in seen else OTHERS
