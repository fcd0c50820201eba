"""What passes between the parties to a reload: the command, the master and the new code.

The master may be many releases older than the other two, so nothing here may ever be taken away
or change its meaning.
"""

import contextlib
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Container, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn, get_args

from llm_server.config.live import LiveConfig
from llm_server.config.loading import ConfigSource
from llm_server.config.schema import KEPT_AT_RELOAD
from llm_server.errors import SetupError
from llm_server.generation import Json
from llm_server.util.folders import scratch_folder

log = logging.getLogger(__name__)

_SUCCESSOR = (sys.executable, "-P", "-m", "llm_server.runtime.successor")
_REHEARSAL_SECONDS = 60

Stage = Literal["ready", "retired"]


class Rehearsal(NamedTuple):
    workers: int
    grace: int
    warnings: list[str]


class Outcome(NamedTuple):
    problem: str  # empty if it succeeded
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Handover:
    source: Json  # the config's: its file, and the flags of `serve`
    content: str  # of that file, byte for byte, when it was found good
    kept: Json  # the settings that only a restart changes
    redis_url: str
    started: float
    layout: str

    @classmethod
    def of(cls, config: LiveConfig, redis_url: str, started: float, layout: str) -> "Handover":
        source = asdict(config.source) | {"path": config.source.path and str(config.source.path)}
        kept = config.settings.model_dump(mode="json", include=set(KEPT_AT_RELOAD))
        return cls(source, config.source.read().decode("latin-1"), kept, redis_url, started, layout)

    def config(self) -> LiveConfig:
        path = self.source["path"]
        source = replace(ConfigSource(**self.source), path=path and Path(path))
        return LiveConfig(source, self.content.encode("latin-1"), self.kept)

    def rehearse(self) -> Rehearsal:
        try:
            done = subprocess.run(
                _SUCCESSOR,
                input=json.dumps(asdict(self)),
                env=_environment(),
                capture_output=True,
                text=True,
                timeout=_REHEARSAL_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SetupError(f"The installed code could not be run: {error}") from None
        if done.returncode:
            raise SetupError(done.stderr.strip()[-2000:] or "The installed code could not start.")
        options = json.loads(done.stdout.splitlines()[-1])
        return Rehearsal(options["workers"], options["graceful_timeout"], options["warnings"])

    def become_worker(self, listener: int, heartbeat: int) -> NoReturn:
        try:
            self._execute(listener, heartbeat)
        except Exception:  # gunicorn would take it for a failed boot, and stop the whole server
            log.exception("The installed code could not be run.")
            time.sleep(1)  # the master starts another at once
            os._exit(1)

    def _execute(self, listener: int, heartbeat: int) -> NoReturn:
        """The handover holds passwords, so it goes through a file in memory."""
        note = os.memfd_create("handover")
        os.pwrite(note, json.dumps(asdict(self)).encode(), 0)
        os.dup2(note, 0)
        for descriptor in (0, listener, heartbeat):
            os.set_inheritable(descriptor, True)
        os.execve(sys.executable, [*_SUCCESSOR, str(listener), str(heartbeat)], _environment())


def _environment() -> dict[str, str]:
    """Returns an environment in which a fresh Python looks for code where the master did."""
    places = filter(None, (sys.path[0], os.environ.get("PYTHONPATH")))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(places)}


class WorkerStages:
    def __init__(self, data_dir: Path) -> None:
        self._folder = scratch_folder(data_dir)

    def leave(self, stage: Stage) -> None:
        (self._folder / f"{stage}-{os.getpid()}").touch()

    def have(self, stage: Stage, pids: Iterable[int]) -> bool:
        return all((self._folder / f"{stage}-{pid}").exists() for pid in pids)

    def keep_only(self, pids: Container[int]) -> None:
        """A later worker may get the id of one that has ended."""
        for stage in get_args(Stage):
            for mark in self._folder.glob(f"{stage}-*"):
                if int(mark.name.partition("-")[2]) not in pids:
                    mark.unlink(missing_ok=True)


def write_outcome(data_dir: Path, began: float, outcome: Outcome) -> None:
    with contextlib.suppress(OSError):  # a full disk must not stop the server; the log tells too
        draft = data_dir / "reload.new"
        draft.write_text(json.dumps({"began": began, **outcome._asdict()}), encoding="utf-8")
        draft.replace(data_dir / "reload.json")


def outcome_since(data_dir: Path, moment: float) -> Outcome | None:
    """Returns the outcome of the first reload after that moment, or None while it lasts."""
    with contextlib.suppress(FileNotFoundError):
        outcome = json.loads((data_dir / "reload.json").read_text(encoding="utf-8"))
        if outcome["began"] >= moment:
            return Outcome(outcome["problem"], outcome["warnings"])
    return None
