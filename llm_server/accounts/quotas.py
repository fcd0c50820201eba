"""Keeps Redis's count of each key's use true: what SQL holds, plus what is on its way there."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gevent.lock import Semaphore

from llm_server.database.connection import DatabaseError, DatabaseThread
from llm_server.database.request_log import Account, accounts_of, load_accounts
from llm_server.database.usage import DAY, Totals, day_of, key_totals, last_minute
from llm_server.generation import Json
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.priority_queue import PriorityQueue, Use
from llm_server.util.deadlines import give_up_after

_SEEDING_SECONDS = 2
_RESEED_SECONDS = 10


@dataclass(slots=True)
class _Charge:
    accounts: list[str]
    tokens: int
    at: float
    is_set_aside: bool = False


class Quotas:
    def __init__(self, queue: PriorityQueue, database: DatabaseThread) -> None:
        self._queue = queue
        self._database = database
        self._unwritten: dict[str, _Charge] = {}
        self._unsettled: dict[str, Json] = {}
        # A restore that overtook a settlement would leave a request counted twice.
        self._telling_redis = Semaphore()

    def charge(self, request_id: str, accounts: list[str], tokens: int | None) -> None:
        """Records or corrects a request's charge. None withdraws it."""
        if tokens is None:
            self._unwritten.pop(request_id, None)
        else:
            new = _Charge(accounts, tokens, time.monotonic())
            known = self._unwritten.setdefault(request_id, new)
            known.tokens, known.is_set_aside = tokens, False

    def reserve(self, request_id: str, accounts: list[str], tokens: int) -> None:
        """Sets aside the most that a request in progress may be charged."""
        self._unwritten.setdefault(request_id, _Charge(accounts, tokens, time.monotonic(), True))

    def use_of(self, key_id: str) -> Use:
        """Includes what has not reached SQL, unless Redis is away. Raises DatabaseError."""
        with contextlib.suppress(QueueUnavailable):
            if not (use := self._queue.use_of(key_id, day_of(time.time()))):
                self.seed(key_id)
                use = self._queue.use_of(key_id, day_of(time.time()))
            if use:
                return use
        return Use(*self._database.run(key_totals, [key_id]).get(key_id, Totals()))

    def written(self, rows: Iterable[Json], totals: dict[str, Account], day: str) -> None:
        """These rows are in SQL, and `totals`, which were read on `day`, include them."""
        with self._telling_redis:
            for row in rows:
                for account in filter(totals.__contains__, accounts_of(row)):
                    self._unwritten.pop(row["request_id"], None)
                    entry = self._unsettled.setdefault(account, {"written": []})
                    entry.update(_entry(account, totals[account], day))
                    entry["written"].append(row["request_id"])

    def replace(self, rows: list[Json], sums: list[Json]) -> None:
        """Lets each of `sums` stand for several unwritten rows. Until SQL has it, it is one use."""
        with self._telling_redis:
            charges = {
                row["request_id"]: self._unwritten.pop(row["request_id"], None) for row in rows
            }
            for row in sums:
                if charge := charges.pop(row["request_id"]):
                    charge.tokens = (
                        row["prompt_tokens"] + row["response_tokens"] - row["waived_tokens"]
                    )
                    self._unwritten[row["request_id"]] = charge
            gone = [
                _entry(account, Account(), "") | {"written": [request_id]}
                for request_id, charge in charges.items()
                for account in (charge.accounts if charge else ())
            ]
        with contextlib.suppress(QueueUnavailable), self.restoring() as unwritten:
            kept = {row["request_id"] for row in sums}
            self._queue.restore(charges=[charge for charge in unwritten if charge[1] in kept])
            self._queue.settle(day_of(time.time()), gone)

    def settle(self) -> None:
        """Tells Redis which rows SQL now has. After QueueUnavailable it can be called again."""
        with self._telling_redis:
            if self._unsettled:
                self._queue.settle(day_of(time.time()), list(self._unsettled.values()))
                self._unsettled.clear()

    def seed(self, key_id: str) -> None:
        """Loads a key's totals from SQL into Redis."""
        day = day_of(time.time())
        totals, recent, is_known = Account(), {}, False
        with contextlib.suppress(DatabaseError), give_up_after(_SEEDING_SECONDS):
            totals = self._database.run(load_accounts, [key_id])[key_id]
            recent, is_known = self._database.run(last_minute, key_id), True
        now = time.time()
        # Without the database the key is served on what Redis has, and seeded again before long.
        seed = {
            "minute": {request_id: now - at for request_id, at in recent.items()},
            "lasts": DAY if is_known else _RESEED_SECONDS,
        }
        entry = _entry(key_id, totals, day) | {"written": [], "seed": seed}
        self._queue.settle(day_of(now), [entry])

    @contextlib.contextmanager
    def restoring(self) -> Iterator[list[tuple[str, str, int, float, bool]]]:
        with self._telling_redis:
            now = time.monotonic()
            yield [
                (account, request, charge.tokens, now - charge.at, charge.is_set_aside)
                for request, charge in self._unwritten.items()
                for account in charge.accounts
            ]


def _entry(key_id: str, totals: Account, day: str) -> Json:
    return {"key": key_id, "day": day, **totals._asdict()}
