"""Every duty: what it runs, how often, and how many processes run it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from llm_server.accounts.connections import Connections
from llm_server.accounts.directory import Directory
from llm_server.duties.alerts import Alerts
from llm_server.duties.config_follower import ConfigFollower
from llm_server.duties.health import HealthChecker
from llm_server.duties.heartbeat import Heartbeat
from llm_server.duties.load_watch import LEARNING_SECONDS, LoadWatch
from llm_server.duties.log_writer import LogWriter
from llm_server.duties.progress import report_progress
from llm_server.lending.roster import Roster
from llm_server.workers.dispatcher import Dispatcher
from llm_server.workers.jobs import Jobs
from llm_server.workers.recorder import Recorder
from llm_server.workers.switchboard import Switchboard
from llm_server.workers.tally import WINDOW_SECONDS


@dataclass(frozen=True)
class Crew:
    """The parts of a process that have duties."""

    alerts: Alerts
    config: ConfigFollower
    connections: Connections
    directory: Directory
    dispatcher: Dispatcher
    health: HealthChecker
    heartbeat: Heartbeat
    jobs: Jobs
    load_watch: LoadWatch
    log_writer: LogWriter
    recorder: Recorder
    roster: Roster
    switchboard: Switchboard


class Duty(NamedTuple):
    name: str
    run: Callable[[Crew], object]
    every: float  # seconds between runs; 0 for one that does its own waiting
    # Beyond a process, `every` is whole seconds, and a run too many must do no harm.
    once_per: Literal["process", "node", "cluster"] = "process"


DUTIES = (
    Duty("heartbeat", lambda crew: crew.heartbeat.wait_and_beat(), 0),
    Duty("inbox", lambda crew: crew.dispatcher.listen(crew.switchboard.receive), 0),
    Duty("relay", lambda crew: crew.roster.relay.listen(), 0),
    Duty("loans", lambda crew: crew.roster.follow(), 1),
    Duty("tick", lambda crew: crew.jobs.tick(), 0.1),
    Duty("health", lambda crew: crew.health.probe_due(), 0.1),
    Duty("nudge", lambda crew: crew.dispatcher.nudge(crew.config.settings.preempt_after), 0.2),
    Duty("load", lambda crew: crew.load_watch.watch(), LEARNING_SECONDS),
    Duty("log", lambda crew: crew.log_writer.flush(), 0.25),
    Duty("running", lambda crew: crew.jobs.note_progress(), 1),
    Duty("config", lambda crew: crew.config.follow(), 0.5),
    Duty("keys", lambda crew: crew.directory.refresh(), 2),  # for edits that nobody announced
    Duty("connections", lambda crew: crew.connections.make_room(), 0.25),
    Duty("refusals", lambda crew: crew.recorder.sum_up_refusals(), WINDOW_SECONDS),
    Duty("progress", lambda crew: report_progress(crew.dispatcher), 0.5),
    Duty("alerts", lambda crew: crew.alerts.watch(crew.log_writer.is_stuck), 1),
    Duty("webhook", lambda crew: crew.alerts.send(), 1),
    Duty("addresses", lambda crew: crew.log_writer.forget_old_addresses(), 3600, "cluster"),
    Duty("recovery", lambda crew: crew.log_writer.recover(), 5, "node"),
    Duty("pruning", lambda crew: crew.log_writer.prune(), 10, "node"),
)
