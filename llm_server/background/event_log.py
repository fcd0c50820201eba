"""Notices what changes in the cluster, for the History page. database/events.py stores it."""

import contextlib
import platform
import time
from collections import deque
from collections.abc import Iterator
from importlib.metadata import version

from llm_server.accounts.access_cache import AccessCache
from llm_server.cluster.backend import Backend
from llm_server.cluster.cluster import Cluster
from llm_server.config.live import LiveConfig
from llm_server.database.connection import DatabaseError, DatabaseThread
from llm_server.database.events import BACKEND, Event, add_events
from llm_server.util.redaction import digest

_MAX_UNWRITTEN = 1000


class EventLog:
    def __init__(
        self,
        config: LiveConfig,
        cluster: Cluster,
        access: AccessCache,
        database: DatabaseThread,
        started: float,
    ) -> None:
        self._config = config
        self._cluster = cluster
        self._access = access
        self._database = database
        self._host = platform.node()
        self._node = f"{self._host} {digest(str(config.settings.data_dir))[:8]}"
        self._settings = config.settings
        self._seen: dict[tuple[str, str], str] = {}
        release = version("llm-server")  # A reload keeps `started`, but may bring a new release.
        text = f"llm-server {release} started on {self._host}."
        start = Event("start", self._node, f"{started} {release}"[:64], text, time.time())
        self._unwritten = deque([start], _MAX_UNWRITTEN)

    def watch(self) -> None:
        now, states = time.time(), {(it.kind, it.subject): it for it in self._states()}
        for (kind, name), state in self._seen.items():
            if kind == "lender" and state and (kind, name) not in states:
                self._unwritten.append(Event("lender", name, "", f"{BACKEND} has left.", now))
        for key, event in states.items():
            if self._seen.get(key) != event.state:
                self._unwritten.append(event._replace(timestamp=event.timestamp or now))
        self._seen = {key: event.state for key, event in states.items()}

    def write(self) -> None:
        self.watch()
        if batch := list(self._unwritten):
            with contextlib.suppress(DatabaseError):  # The log writer reports an outage.
                self._database.run(add_events, batch)
                self._unwritten = deque(list(self._unwritten)[len(batch) :], _MAX_UNWRITTEN)

    def _states(self) -> Iterator[Event]:
        yield self._of_config()
        if not self._access.version:  # The drains and the maintenance have not been read yet.
            return
        message = self._access.maintenance
        text = "Maintenance ended." if message is None else f"Maintenance began: {message}"
        yield Event("maintenance", "", "" if message is None else "on", text)
        for backend in self._cluster.backends.values():
            if backend.is_checked:
                yield from _of_backend(backend)

    def _of_config(self) -> Event:
        """Only keys are named, since values may be secret."""
        before, self._settings = self._settings, self._config.settings
        is_same = before is self._settings
        keys = (
            []
            if is_same
            else [key for key, value in before if value != getattr(self._settings, key)]
        )
        text = f"The config changed on {self._host}{': ' * bool(keys)}{', '.join(keys)}."
        return Event("config", self._node, str(self._config.fingerprint), text)


def _of_backend(backend: Backend) -> Iterator[Event]:
    name, problem = backend.stored_name, backend.problem
    if backend.lender_member:
        whose = f"{BACKEND}, the GPU of {backend.lender or 'a member'},"
        yield Event("lender", name, "" if problem else "lent", f"{whose} {problem or 'is lent'}.")
    else:
        text = f"{BACKEND} is down: it {problem}." if problem else f"{BACKEND} is up again."
        yield Event("backend", name, "down" if problem else "", text)
    text = f"{BACKEND} was {'drained' if backend.drained else 'put back in service'}."
    yield Event("drain", name, "drained" if backend.drained else "", text)
    if backend.last_failure:
        at, reason = backend.last_failure
        state = f"{at // 60:.0f} {digest(reason)[:8]}"  # The same error is told once a minute.
        yield Event("error", name, state, f"{BACKEND} failed a request: it {reason}.", at)
