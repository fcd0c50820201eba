"""All the backends, and which model a name stands for."""

import logging
from collections.abc import Callable, Collection, Mapping
from operator import attrgetter
from typing import get_args

import gevent

from llm_server.cluster.backend import Backend, BackendStats
from llm_server.cluster.capabilities import spellings
from llm_server.cluster.model import RESTART_SECONDS, Model, why_not
from llm_server.cluster.model_cache import CachedModel, CachedModels, ModelCache
from llm_server.cluster.names import bare, warnings_about_config
from llm_server.config.backend_names import backend_name
from llm_server.config.schema import BackendSettings, ModelSettings, Settings
from llm_server.errors import NotFound, ServerError, Unavailable
from llm_server.generation import Kind
from llm_server.wire.pacing import Pacer

log = logging.getLogger(__name__)


class Cluster:
    def __init__(self, settings: Settings, cache: ModelCache | None = None) -> None:
        self._cache = cache or ModelCache()
        self.defaults = dict(self._cache.content.defaults)  # by kind, where the config names none
        self.backends: dict[str, Backend] = {}
        self._configured: dict[str, Backend] = {}
        self._lent: Mapping[str, Backend] = {}
        self.models: dict[str, Model] = {}
        self.lendable: set[str] = set()  # the models that lenders' keys name, here or away
        self.on_change: Callable[[], None] = lambda: None
        self._by_name: dict[str, Model] = {}
        self._drained: Mapping[str, str] = {}
        self._seen: object = None
        self._pacer = Pacer()
        self._warned: set[str] = set()
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """A backend that is no longer listed gets no new work; what it is running goes on."""
        listed = {entry.id for entry in settings.cluster}
        gone = (backend for backend in self._configured.values() if backend.id not in listed)
        unlisted = {backend.settings.address: backend for backend in gone}
        found = []
        for entry in settings.cluster:
            label = backend_name(entry.id, settings)
            backend = earlier = self._configured.get(entry.id) or unlisted.pop(entry.address, None)
            if backend is None or _connection(backend.settings) != _connection(entry):
                backend = Backend(entry, label, settings.connect_timeout)
                backend.remember(self._cache.content.capabilities.get(entry.id, {}))
            found.append((backend, earlier, entry, label))
        if self.backends:  # or a replaced backend's queue would be refused before the new one is up
            gevent.joinall(
                [gevent.spawn(backend.probe) for backend, *_ in found if backend.engine is None]
            )
        # Nothing below waits, so no request sees the change half made.
        for backend, earlier, entry, label in found:
            if earlier and earlier.id != entry.id:  # what it is running must still count
                backend.changes.former_id = earlier.changes.former_id or earlier.id
            backend.id, backend.settings, backend.label = entry.id, entry, label
            backend.transport.connect_timeout = settings.connect_timeout
            backend.transport.pacer = self._pacer
        self.settings, self._configured = settings, {backend.id: backend for backend, *_ in found}
        self._seen = None
        self.set_lent(self._lent)

    def set_lent(self, backends: Mapping[str, Backend]) -> None:
        self._lent, self.backends = backends, {**self._configured, **backends}
        self.set_drained(self._drained)

    def set_drained(self, addresses: Mapping[str, str]) -> None:
        self._drained = addresses
        for backend in self.backends.values():
            backend.drained = bool(self.drains_of(backend))
        self.update()

    def drains_of(self, backend: Backend) -> list[str]:
        """Returns the ids under which it is drained: its own, and those before it was renamed."""
        return [
            name
            for name, address in self._drained.items()
            if name == backend.id
            or (address == backend.settings.address and name not in self.backends)
        ]

    def adopt(self, backend_stats: Mapping[str, BackendStats]) -> None:
        for backend_id, stats in backend_stats.items():
            if backend := self.backends.get(backend_id):
                backend.adopt(stats)
        self.update()

    def adopt_default(self, name: str) -> None:
        """Takes the cluster's default model, which another process may have chosen first."""
        if self._can_be_default(name, "chat"):
            self.defaults["chat"] = name
            self._keep_defaults()

    def update(self) -> None:
        backends = self.backends.values()
        state_of = attrgetter(
            "is_checked", "is_working", "known_slots", "capabilities", "trust", "is_proven"
        )
        seen = [(backend, state_of(backend)) for backend in backends]
        if seen == self._seen:
            return
        self._seen = seen
        # A model stays known while its backends are being replaced or are away: its users should
        # get an error, not another model.
        away = list(self.models) if not self.knows_every_model else []
        served = [name for backend in backends for name in backend.models]
        configured = self.settings.models
        # The config may spell a name with `:latest` where the engine does not, or the other way.
        unseen = [name for name in configured if {*served, *away}.isdisjoint(spellings(name))]
        self.models = {
            name: Model(
                name,
                next(filter(None, map(configured.get, spellings(name))), ModelSettings()),
                tuple(backend for backend in backends if name in backend.capabilities),
            )
            for name in (*served, *away, *unseen)
            if not (name in configured and configured[name].base)
        }
        self._index()
        for name, own in configured.items():
            if own.base:
                base = self.find(own.base) or Model(own.base, ModelSettings(), ())
                self.models[name] = Model(name, own.over(base.settings), base.backends, base.name)
        self._index()
        if self._configured and self.knows_every_model:
            self._warn_of_unserved_names()
        self._keep_defaults()
        self.on_change()

    def _index(self) -> None:
        # Later names win, so the admin's aliases beat a name that only a lender gives.
        models = sorted(self.models.values(), key=lambda model: not model.is_only_lent)
        exact = {
            bare(name): model for model in models for name in (model.name, *model.settings.aliases)
        }
        self._by_name = {spellings(name)[1]: model for name, model in exact.items()} | exact

    def _can_be_default(self, name: str, kind: Kind) -> bool:
        model = self.models.get(name)
        return bool(model and self._may_lead(model) and model.kind == kind)

    def _may_lead(self, model: Model) -> bool:
        """A lender or a paid API gives the default only where the config has nothing better."""
        configured = {backend.trust for backend in self._configured.values()}
        best = next((trust for trust in ("own", "paid") if trust in configured), "lent")
        return not model.trusts.isdisjoint((best, "own"))

    def _keep_defaults(self) -> None:
        """Members rely on a default, so it stays while any configured backend has it, up or not."""
        backends = self._configured.values()
        for kind in get_args(Kind) if all(backend.is_checked for backend in backends) else ():
            served = [model for model in self.of_kind(kind) if self._may_lead(model)]
            if served and not self._can_be_default(self.defaults.get(kind, ""), kind):
                self.defaults[kind] = _first_choice(served).name
        capabilities = {
            backend.id: {
                k: CachedModel(context=served.context, kind=served.kind)
                for k, served in backend.capabilities.items()
            }
            for backend in backends
        }
        named = [(model.name, *model.settings.aliases) for model in self.of_kind("embedding")]
        embedders = sorted(set(self._cache.content.embedders).union(*named))
        self._cache.keep(
            CachedModels(
                defaults=self.defaults,
                capabilities=capabilities,
                embedders=embedders,
                served=self.served,
            )
        )

    def has_embedded_as(self, name: str) -> bool:
        return any(spelling in self._cache.content.embedders for spelling in spellings(name))

    def _warn_of_unserved_names(self) -> None:
        for name, warning in warnings_about_config(self.settings, self.served).items():
            if name not in self._warned:
                self._warned.add(name)
                log.warning("%s", warning)

    @property
    def served(self) -> list[str]:
        """Returns the names of the models that have a backend, up or not."""
        return [name for name, model in self.models.items() if model.backends]

    def find(self, name: str) -> Model | None:
        return self._by_name.get(bare(name))

    def of_kind(self, kind: Kind) -> list[Model]:
        return [model for model in self.models.values() if model.kind == kind]

    def default(self, allowed: Collection[Model] = (), kind: Kind = "chat") -> Model:
        """Returns the model for a request that names none, from among `allowed` if that is given.
        It is of another kind only if none is of this."""
        if name := self.settings.default_model:
            model = self.find(name) or Model(name, ModelSettings(), ())
            if model.kind == kind and (not allowed or model in allowed):
                return model
        models = allowed or [
            model for model in self.models.values() if self._may_lead(model) or not model.backends
        ]
        if (chosen := self.models.get(self.defaults.get(kind, ""))) and chosen in models:
            return chosen
        if models:
            return _first_choice([model for model in models if model.kind == kind] or models)
        raise self.unavailable()

    @property
    def knows_every_model(self) -> bool:
        return all(backend.models or backend.engine for backend in self._configured.values())

    def unknown_model(self, shown: Collection[str] | None = None) -> ServerError:
        if not self.models:
            return self.unavailable()
        # The name is not repeated: it came from a URL, where it might be a misplaced key.
        known = ", ".join(self.models if shown is None else shown)
        return NotFound(f"Unknown model. This server has: {known}.", code="model_not_found")

    @property
    def can_serve(self) -> bool:
        return any(model.usable() for model in self.models.values())

    def unavailable(self) -> Unavailable:
        backends = self.backends.values()
        away = tuple(backend for backend in backends if not (backend.is_working and backend.models))
        reason = why_not(away) if self.backends else "none is configured"
        return Unavailable(f"No backend is available: {reason}.", retry_after=RESTART_SECONDS)


def _first_choice(models: Collection[Model]) -> Model:
    """Picks the chat model with most slots. Other kinds go by name, so that all nodes agree."""
    chats = [model for model in models if model.kind == "chat"]
    most_slots = max(chats, key=lambda model: model.own.slots, default=None)
    return most_slots or min(models, key=attrgetter("name"))


def _connection(settings: BackendSettings) -> object:
    return settings.model_dump(exclude={"concurrent_gens", "name"})
