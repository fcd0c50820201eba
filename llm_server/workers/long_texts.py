"""Cuts a row's long texts into pieces, and leaves out those that are stored already.

The cuts are chosen by the text around them, not by their offsets, so a turn has the same pieces as
the last one even if its start has been dropped. database/pieces.py explains the rest.
"""

import contextlib
import hashlib
import math
from collections.abc import Iterable, Mapping
from itertools import pairwise

from cachetools import LRUCache
from pyfastcdc import FastCDC

from llm_server.accounts.access_cache import AccessCache
from llm_server.config.live import LiveConfig
from llm_server.database.pieces import Manifest, scope_name
from llm_server.database.usage import DAY, HOUR
from llm_server.generation import Json
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.shared_store import SharedStore
from llm_server.util.redaction import IN_BOTH_PREFIXES, without_issued_keys
from llm_server.workers.job import Job

_CUTTER = FastCDC(avg_size=2048, min_size=512, max_size=4096)
_ID_LENGTH = 14  # Ids are keyed, so nobody can look for two pieces that have the same one.
_FEW_PIECES = 6  # which are sooner written again than looked up in Redis
_MAX_KNOWN = 200_000


class LongTexts:
    def __init__(self, config: LiveConfig, store: SharedStore, access: AccessCache) -> None:
        self._config = config
        self._store = store
        self._access = access
        # By scope, the pieces that are in SQL or in this process's journal.
        self._known: LRUCache[str, set[str]] = LRUCache(_MAX_KNOWN, getsizeof=len)

    def manifest_of(self, job: Job, texts: Mapping[str, bytes]) -> Manifest:
        scope = self._scope_of(job)
        cut = {column: self._cut(text) for column, text in texts.items()}
        known = self._known.get(scope, ())
        new = {
            name: piece for pieces in cut.values() for name, piece in pieces if name not in known
        }
        if len(new) > _FEW_PIECES:  # Another process may have stored this conversation.
            with contextlib.suppress(QueueUnavailable):
                stored = self._store.members_of(f"pieces:{scope}", list(new))
                self._remember(scope, stored)
                new = {name: piece for name, piece in new.items() if name not in stored}
        listed = {column: [name for name, _ in pieces] for column, pieces in cut.items()}
        return Manifest(
            scope=scope, pieces=listed, new={name: str(it, "utf-8") for name, it in new.items()}
        )

    def _scope_of(self, job: Job) -> str:
        caller, days = job.caller, self._config.settings.log_retention_days
        owner = caller.key.member if caller.key else caller.address
        if job.received <= (erased_at := self._access.erased_at(owner)):
            return scope_name(0, job.id)
        # A scope must have ended by the time that its first rows are pruned.
        period = max(min(DAY, (days or math.inf) * DAY / 2), 1)
        until = math.ceil((job.received // period + 1) * period)
        return scope_name(until, owner, erased_at, self._access.secret)

    def _cut(self, text: bytes) -> list[tuple[str, memoryview]]:
        if IN_BOTH_PREFIXES.encode() in text:  # A key that was cut in two would not be recognised.
            text = without_issued_keys(text.decode()).encode()
        cuts = [chunk.offset for chunk in _CUTTER.cut_buf(text)]
        for at, offset in enumerate(cuts):
            while text[offset] & 0xC0 == 0x80:  # It is in the middle of a character.
                cuts[at] = offset = offset - 1
        keyed, view, pieces = hashlib.sha256(self._access.secret), memoryview(text), []
        for start, end in pairwise([*cuts, len(text)]):
            (hashed := keyed.copy()).update(piece := view[start:end])
            pieces.append((hashed.hexdigest()[:_ID_LENGTH], piece))
        return pieces

    def note_journaled(self, manifest: Manifest) -> None:
        self._remember(manifest["scope"], manifest["new"])

    def _remember(self, scope: str, names: Iterable[str]) -> None:
        (known := self._known.pop(scope, set())).update(names)
        if 0 < len(known) <= _MAX_KNOWN:
            self._known[scope] = known

    def note_stored(self, rows: Iterable[Json]) -> None:
        """Other processes hear only of pieces that are in SQL, since a journal may be lost."""
        by_scope: dict[str, set[str]] = {}
        for manifest in filter(None, (row.get("manifest") for row in rows)):
            by_scope.setdefault(manifest["scope"], set()).update(manifest["new"])
        with contextlib.suppress(QueueUnavailable):
            for scope, names in by_scope.items():
                self._store.add_members(f"pieces:{scope}", names, 2 * HOUR)

    def forget(self) -> None:
        """A journaled row has lost its text, so later ones must bring all their pieces again."""
        self._known.clear()
