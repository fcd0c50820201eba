"""Requests that cost their sender nothing, counted by address so that they cost us little too.

Only a request that is refused anyway is ever touched by this.
"""

import time
from collections import defaultdict
from dataclasses import dataclass

from llm_server.config.live import LiveConfig
from llm_server.database.request_log import TEXT_COLUMNS, without_text
from llm_server.errors import ServerError, TooManyRequests
from llm_server.generation import Json

WINDOW_SECONDS = 60

_TEXT_CHARACTERS = 128 << 10  # in an address's rows of one window
_MAX_ADDRESSES = 20  # whose allowance all together may use
_MAX_KNOWN = 10_000
_BARE_CHARACTERS = 100


@dataclass(slots=True)
class _Count:
    answers: int = 0
    rows: int = 0
    characters: int = 0
    unstored: int = 0
    last: Json | None = None  # of those


class RejectionLimiter:
    def __init__(self, config: LiveConfig) -> None:
        self._config = config
        self._counts: dict[str, _Count] = defaultdict(_Count)
        self._all = _Count()
        self._began = time.monotonic()

    def answer_to(self, network: str, error: ServerError) -> ServerError:
        """Returns the refusal itself, or a 429 once the address has had too many."""
        count, limit = self._count_of(network), self._config.settings.refusals_per_minute
        count.answers += 1
        if count.answers <= limit or error.retry_after is not None:
            return error
        message = f"Too many of your requests were refused: over {limit} a minute."
        message += f" This one: {error}"
        wait = self._began + WINDOW_SECONDS - time.monotonic()
        return TooManyRequests(message, limit=limit, retry_after=max(wait, 1))

    def to_store(self, network: str, row: Json) -> Json | None:
        """Returns the row. After many from one address it loses its text, and after more it is
        None."""
        own, everyone = self._count_of(network), self._all
        limit = self._config.settings.refusals_per_minute
        if own.rows >= limit or everyone.rows >= limit * _MAX_ADDRESSES:
            own.unstored, own.last = own.unstored + 1, _bare(row)
            return None
        if max(own.characters, everyone.characters / _MAX_ADDRESSES) >= _TEXT_CHARACTERS:
            row = _bare(row)
        else:
            size = sum(len(row[column] or "") for column in (*TEXT_COLUMNS, "request_url", "error"))
            size += sum(map(len, row["manifest"]["new"].values())) if "manifest" in row else 0
            own.characters, everyone.characters = own.characters + size, everyone.characters + size
        own.rows, everyone.rows = own.rows + 1, everyone.rows + 1
        return row

    def end_window(self) -> list[Json]:
        """Returns each address's last unstored row, with the number of rows that it stands for."""
        counts, self._counts = self._counts.values(), defaultdict(_Count)
        self._all, self._began = _Count(), time.monotonic()
        lasts = ((count.last, count.unstored) for count in counts if count.last)
        return [
            row | {"parameters": f'{{"repeats":{count}}}', "requests": count}
            for row, count in lasts
        ]

    def _count_of(self, network: str) -> _Count:
        is_known = network in self._counts or len(self._counts) < _MAX_KNOWN
        return self._counts[network if is_known else ""]


def _bare(row: Json) -> Json:
    cut = {name: row[name] and row[name][:_BARE_CHARACTERS] for name in ("request_url", "error")}
    return without_text(row) | cut
