"""Builds, starts and stops everything that one process runs behind its routes."""

import contextlib
import logging
import platform
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gevent
from gevent.lock import Semaphore

from llm_server.accounts.access_cache import AccessCache
from llm_server.accounts.caller import Users
from llm_server.accounts.prompt_cache import PromptCache
from llm_server.accounts.quotas import Quotas
from llm_server.background.alerts import Alerts
from llm_server.background.event_log import EventLog
from llm_server.background.health import HealthChecker
from llm_server.background.heartbeat import Heartbeat, report_pause_costs, report_progress
from llm_server.background.lender_checks import LenderChecks
from llm_server.background.load_watch import LEARNING_SECONDS, LoadWatch
from llm_server.background.log_writer import LogWriter
from llm_server.background.pruning import Pruner
from llm_server.background.rechecks import RECHECK_SECONDS, recheck_failing
from llm_server.background.stats import Stats
from llm_server.cluster.cluster import Cluster
from llm_server.cluster.model_cache import ModelCache
from llm_server.cluster.tokenizer import Tokenizer
from llm_server.config.live import SETTLE_SECONDS, LiveConfig
from llm_server.config.schema import Settings
from llm_server.database.connection import DatabaseThread
from llm_server.database.journal import Journal
from llm_server.generation import Json
from llm_server.lending.registry import LenderRegistry
from llm_server.logs import configure_logging
from llm_server.metrics import Metrics
from llm_server.queue.connection import QueueUnavailable, RedisClient
from llm_server.queue.messaging import Messaging
from llm_server.queue.priority_queue import PriorityQueue
from llm_server.queue.rpc import CHANGED, FLUSH, LOANS, ClusterRpc
from llm_server.queue.shared_store import SharedStore
from llm_server.resources.byte_budget import ByteBudget
from llm_server.resources.connections import ClientConnections
from llm_server.sign_in.membership import CHECK_SECONDS, Membership
from llm_server.util import fd_limits
from llm_server.util.deadlines import give_up_after, wait_until
from llm_server.util.folders import scratch_folder
from llm_server.util.redaction import digest
from llm_server.workers.context import WorkerContext
from llm_server.workers.dispatcher import Dispatcher
from llm_server.workers.jobs import Jobs
from llm_server.workers.long_texts import LongTexts
from llm_server.workers.moderator import Moderator
from llm_server.workers.overflow import Overflow
from llm_server.workers.preparation import Preparer
from llm_server.workers.recorder import Recorder
from llm_server.workers.rejections import WINDOW_SECONDS

log = logging.getLogger(__name__)

_RECOVERY_SECONDS = 3
_CLEANUP_SECONDS = 1.5


class PeriodicTask(NamedTuple):
    name: str
    run: Callable[[], object]
    every: float  # seconds between runs; 0 for a task that does its own waiting
    # Processes that name the same group share the runs. A run too many must then do no harm.
    group: str = ""

    def repeat(self, is_our_turn: "Callable[[PeriodicTask], bool]") -> None:
        while True:
            try:
                if not self.group or is_our_turn(self):
                    self.run()
            except Exception:  # A task that ended here would be missed for the life of the process.
                log.exception("The background task %s failed.", self.name)
                gevent.sleep(1)
            if self.every:
                gevent.sleep(self.every)


class Services:
    """Nothing runs until `start` is called."""

    def __init__(self, config: LiveConfig, redis_url: str, started: float | None = None) -> None:
        settings = config.settings
        self.config = config
        redis = RedisClient(redis_url)
        self.queue = PriorityQueue(redis, settings.lease_timeout)
        self.store, self._messaging = SharedStore(redis), Messaging(redis)
        self.rpc = ClusterRpc(self._messaging, self._answer)
        self.cluster = Cluster(settings, ModelCache.of(settings.data_dir))
        self.tokenizer = Tokenizer()
        self.metrics = Metrics(scratch_folder(settings.data_dir))
        self.journal = Journal(settings.data_dir / "journal")
        # Pages get a thread of their own, so that a slow report delays no change to a key.
        self.database, lookups = DatabaseThread(settings), DatabaseThread(settings)
        self.access = AccessCache(lookups, self.cluster)
        long_texts = LongTexts(config, self.store, self.access)
        self.recorder = Recorder(config, self.journal, self.metrics, long_texts)
        self.lenders = LenderRegistry(self.store, self._messaging, self.cluster, self.access)
        self.users = Users()
        self.membership = Membership(config, self.database, self.rpc.announce_change)
        self.byte_budget = ByteBudget(config)
        self.connections = ClientConnections(config)
        self.quotas = Quotas(self.queue, lookups)
        self._dispatcher = dispatcher = Dispatcher(self.queue, self.quotas)
        prompt_cache, self._overflow = PromptCache(self.store, self.access), Overflow(lookups)
        context = WorkerContext(
            config=config,
            cluster=self.cluster,
            preparer=Preparer(
                self.tokenizer, Moderator(self.metrics.count_unchecked), prompt_cache
            ),
            dispatcher=dispatcher,
            quotas=self.quotas,
            recorder=self.recorder,
            metrics=self.metrics,
            overflow=self._overflow,
            prompt_cache=prompt_cache,
            descriptors=Semaphore(fd_limits.for_attempts()),
        )
        self.jobs = Jobs(context)
        started = started or time.time()
        self.stats = Stats(self.cluster, dispatcher, self.jobs, self.access, started)
        self.events = EventLog(config, self.cluster, self.access, lookups, started)
        self._alerts = Alerts(context, self.store, self.access)
        self._checks = LenderChecks(context, self.lenders, lookups, partial(self.rpc.ask, LOANS))
        self._heartbeat = Heartbeat(dispatcher, self.quotas, self.cluster)
        self._log_writer = LogWriter(config, self.journal, self.quotas, self.recorder)
        empty_journals = partial(self.rpc.announce_change, FLUSH)
        self._pruner = Pruner(config, self._log_writer.database, self.recorder.disk, empty_journals)
        self._health = HealthChecker(self.cluster, self.store)
        self._greenlets: list[gevent.Greenlet[..., None]] = []
        self.cluster.on_change = dispatcher.beat_wanted.set
        self.access.on_change = self._follow_access

    def _follow_access(self) -> None:
        self.jobs.end_those_of(self.access.why_barred)
        self.events.watch()

    def _background_tasks(self) -> list[PeriodicTask]:
        dispatcher, log_writer, task = self._dispatcher, self._log_writer, PeriodicTask
        pruner = self._pruner
        node = digest(f"{platform.node()} {self.settings.data_dir}")
        return [
            task("heartbeat", self._heartbeat.wait_and_beat, 0),
            task("inbox", lambda: dispatcher.listen(self._messaging, self.rpc.receive), 0),
            task("relay", self.lenders.relay.listen, 0),
            task("loans", self.lenders.follow, 1),
            task("checks", self._checks.watch, 0.5),
            task("tick", self.jobs.tick, 0.1),
            task("health", self._health.probe_due, 0.1),
            task("schedule", lambda: dispatcher.schedule(self.settings.preempt_after), 0.2),
            task("load", LoadWatch(dispatcher).watch, LEARNING_SECONDS),
            task("log", log_writer.flush, 0.25),
            task("running", self.jobs.note_progress, 1),
            task("config", self._follow_config, 0.5),
            task("keys", self.access.refresh, 2),  # This finds the edits that nobody announced.
            task("connections", self.connections.make_room, 0.25),
            task("refusals", self.recorder.sum_up_refusals, WINDOW_SECONDS),
            task("progress", lambda: report_progress(dispatcher), 0.5),
            task("pauses", lambda: report_pause_costs(dispatcher), 0.5),
            task("alerts", lambda: self._alerts.watch(log_writer.is_stuck, pruner.problem), 1),
            task("budgets", self._overflow.settle, 1),
            task("events", self.events.write, 0.5),
            task(
                "rechecks",
                partial(recheck_failing, self.cluster, dispatcher),
                RECHECK_SECONDS,
                "cluster",
            ),
            task("webhook", self._alerts.send, 1),
            task("members", self._check_members, CHECK_SECONDS),
            task("hourly", pruner.prune_hourly, 3600, "cluster"),
            task("recovery", log_writer.recover, 5, node),
            task("pruning", pruner.prune, 10, node),
        ]

    def _is_our_turn(self, task: PeriodicTask) -> bool:
        """There is no leader: whoever asks first in each period runs it. Without Redis, all do."""
        with contextlib.suppress(QueueUnavailable):
            if self._dispatcher.connected.is_set():
                return not self.store.throttle(f"task:{task.name}:{task.group}", 1, int(task.every))
        return True

    def _check_members(self) -> None:
        """One process takes each check, in SQL. All heed a provider's wish to be left alone."""
        with contextlib.suppress(QueueUnavailable):
            if self.settings.sign_in and not self.store.get("provider-pause"):
                self.membership.check_due(partial(self.store.put, "provider-pause", b"1"))

    def _follow_config(self, settle: float = SETTLE_SECONDS) -> None:
        if self.config.refresh(settle):
            configure_logging(self.settings)
            self.cluster.configure(self.settings)

    @property
    def settings(self) -> Settings:
        return self.config.settings

    def _answer(self, question: Json) -> list[Json]:
        if question == CHANGED:
            return [{}] if self.access.refresh() else []
        if question == LOANS:
            self.lenders.follow()
            return [{}]
        if question == FLUSH:
            # Reading the erasure first ends the scopes of pieces that it concerns.
            return [{}] if self.access.refresh() & self._log_writer.empty_journal() else []
        return self.jobs.answer(question)

    def start(self) -> None:
        """Returns once this process knows its keys and backends, and so can take requests."""
        self._follow_config(settle=0)  # the master's settings may be a moment old
        first_probes = self._health.probe_due()
        self._heartbeat.beat()  # first, so that no change goes unannounced and unread
        self.access.refresh()
        # Quotas are seeded from SQL, so it should first have what a crash left behind.
        gevent.spawn(self._log_writer.recover).join(_RECOVERY_SECONDS)
        gevent.joinall(first_probes)
        self.lenders.follow()
        self._heartbeat.beat()  # the cluster's default model, and our backends' slots
        tasks = self._background_tasks()
        self._greenlets = [gevent.spawn(task.repeat, self._is_our_turn) for task in tasks]

    def drain(self, grace: float) -> None:
        """Refuses new and waiting requests, and gives running ones `grace` seconds to finish."""
        self.jobs.close(lambda job: not job.attempts)
        wait_until(lambda: not (self.jobs or self.lenders.relay.tunnels), grace)
        self.jobs.close(lambda job: True)
        wait_until(lambda: not self.jobs, _CLEANUP_SECONDS)

    def stop(self) -> None:
        """What cannot be written or told in time is recovered from the journal and the lease."""
        self.recorder.sum_up_refusals()
        with give_up_after(_CLEANUP_SECONDS):
            self._overflow.settle()
            self.events.write()
            self._log_writer.flush()
            self._log_writer.flush()  # the first may only have finished an older file
        gevent.killall(self._greenlets)
        with give_up_after(0.5), contextlib.suppress(QueueUnavailable):
            self.queue.leave()
