"""Builds, starts and stops everything that one process runs behind its routes."""

import contextlib
import platform
import time

import gevent

from llm_server.accounts.connections import Connections
from llm_server.accounts.directory import Directory
from llm_server.accounts.ledger import Ledger
from llm_server.accounts.prompt_cache import PromptCache
from llm_server.accounts.quotas import Quotas
from llm_server.accounts.users import Users
from llm_server.cluster.cluster import Cluster
from llm_server.cluster.memory import Memory
from llm_server.cluster.tokenizer import Tokenizer
from llm_server.config.live import LiveConfig
from llm_server.config.schema import Settings
from llm_server.database.connection import DatabaseThread
from llm_server.database.journal import Journal
from llm_server.deadlines import give_up_after, wait_until
from llm_server.duties.alerts import Alerts
from llm_server.duties.config_follower import ConfigFollower
from llm_server.duties.health import HealthChecker
from llm_server.duties.heartbeat import Heartbeat
from llm_server.duties.load_watch import LoadWatch
from llm_server.duties.log_writer import LogWriter
from llm_server.duties.loop import DutyLoop
from llm_server.duties.stats import Stats
from llm_server.duties.table import Crew
from llm_server.folders import scratch_folder
from llm_server.generation import Json
from llm_server.lending.roster import Roster
from llm_server.metrics import Metrics
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.priority_queue import PriorityQueue
from llm_server.secrecy import digest
from llm_server.workers.dispatcher import Dispatcher
from llm_server.workers.jobs import Jobs
from llm_server.workers.moderator import Moderator
from llm_server.workers.overflow import Overflow
from llm_server.workers.preparation import Preparer
from llm_server.workers.recorder import Recorder
from llm_server.workers.switchboard import CHANGED, FLUSH, LOANS, Switchboard
from llm_server.workers.workshop import Workshop

_RECOVERY_SECONDS = 3
_LAST_WORDS_SECONDS = 1.5


class Services:
    """Making one starts nothing."""

    def __init__(self, config: LiveConfig, redis_url: str, started: float | None = None) -> None:
        settings = config.settings
        self.config = config
        self.queue = PriorityQueue.with_lease(redis_url, settings.lease_timeout)
        self.cluster = Cluster(settings, Memory.of(settings.data_dir))
        self.tokenizer = Tokenizer()
        self.metrics = Metrics(scratch_folder(settings.data_dir))
        self.journal = Journal(settings.data_dir / "journal")
        self.recorder = Recorder(config, self.journal, self.metrics)
        # Pages get a thread of their own, so that a slow report delays no change to a key.
        self.database = DatabaseThread(settings)
        lookups = DatabaseThread(settings)
        self.directory = Directory(lookups, self.cluster)

        self.roster = Roster(self.queue, self.cluster, self.directory)
        self.users = Users()
        self.ledger = Ledger(config)
        self.connections = Connections(config)

        self.quotas = quotas = Quotas(self.queue, lookups)
        self._dispatcher = Dispatcher(self.queue, quotas)
        self._heartbeat = Heartbeat(self._dispatcher, quotas, self.cluster)
        self._log_writer = LogWriter(config, self.journal, quotas)
        self._health = HealthChecker(self.cluster, self.queue)
        self.cluster.on_change = self._dispatcher.beat_wanted.set

        self.jobs = Jobs(
            Workshop(
                config=config,
                cluster=self.cluster,
                preparer=Preparer(self.tokenizer, Moderator(self.metrics.count_unchecked)),
                dispatcher=self._dispatcher,
                quotas=quotas,
                recorder=self.recorder,
                metrics=self.metrics,
                overflow=Overflow(lookups),
                prompt_cache=PromptCache(self.queue, self.directory),
            )
        )
        self.directory.on_change = lambda: self.jobs.end_those_of(self.directory.why_barred)
        self.switchboard = Switchboard(self.queue, self._answer)
        self.stats = Stats(
            self.cluster, self._dispatcher, self.jobs, self.directory, started or time.time()
        )
        self._config_follower = ConfigFollower(config, self.cluster)
        crew = Crew(
            alerts=Alerts(self.cluster, self._dispatcher, self.directory, self.recorder),
            config=self._config_follower,
            connections=self.connections,
            directory=self.directory,
            dispatcher=self._dispatcher,
            health=self._health,
            heartbeat=self._heartbeat,
            jobs=self.jobs,
            load_watch=LoadWatch(self._dispatcher),
            log_writer=self._log_writer,
            recorder=self.recorder,
            roster=self.roster,
            switchboard=self.switchboard,
        )
        self._duties = DutyLoop(crew, node=digest(f"{platform.node()} {settings.data_dir}"))

    @property
    def settings(self) -> Settings:
        return self.config.settings

    def _answer(self, question: Json) -> list[Json]:
        if question == CHANGED:
            return [{}] if self.directory.refresh() else []
        if question == LOANS:
            self.roster.follow()
            return [{}]
        if question == FLUSH:
            return [{}] if self._log_writer.empty_journal() else []
        return self.jobs.answer(question)

    def start(self) -> None:
        """Returns once this process knows its keys and backends, and so can take requests."""
        self._config_follower.follow(settle=0)  # the master's settings may be a moment old
        first_probes = self._health.probe_due()
        self._heartbeat.beat()  # first, so that no change goes unannounced and unread
        self.directory.refresh()
        # Quotas are seeded from SQL, so it should first have what a crash left behind.
        gevent.spawn(self._log_writer.recover).join(_RECOVERY_SECONDS)
        gevent.joinall(first_probes)
        self.roster.follow()
        self._heartbeat.beat()  # the cluster's default model, and our backends' slots
        self._duties.start()

    def drain(self, grace: float) -> None:
        """Refuse new and waiting requests, and give running ones `grace` seconds to finish."""
        self.jobs.close(lambda job: not job.attempts)
        wait_until(lambda: not (self.jobs or self.roster.relay.tunnels), grace)
        self.jobs.close(lambda job: True)
        wait_until(lambda: not self.jobs, _LAST_WORDS_SECONDS)

    def stop(self) -> None:
        """What cannot be written or told in time is recovered from the journal and the lease."""
        self.recorder.sum_up_refusals()
        with give_up_after(_LAST_WORDS_SECONDS):
            self._log_writer.flush()
            self._log_writer.flush()  # the first may only have finished an older file
        self._duties.stop()
        with give_up_after(0.5), contextlib.suppress(QueueUnavailable):
            self.queue.leave()
