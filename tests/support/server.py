"""The server under test, run the way an admin runs it."""

import contextlib
import itertools
import os
import shutil
import signal
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import psutil
import pymysql
import redis
import requests
import yaml

from llm_server.util.folders import scratch_folder
from tests.support import forking
from tests.support.clients import caller_headers
from tests.support.ports import HOST, free_port, is_listening, listening_sockets
from tests.support.processes import ROOT, ProcessTree, open_files
from tests.support.waiting import wait_until

QUEUE_KEYS = (
    "llm:tickets",
    "llm:slots:*",
    "llm:line:*",
    "llm:held:*",
    "llm:owned:*",
    "llm:turns:*",
    "llm:turn-of:*",
    "llm:lanes",
)


class Server:
    """`engines` are stand-ins, real engines or `cluster` entries; other keywords are config keys.

    `concurrent_gens` goes into every entry that names none. Its commands are forked from a
    template, unless `fork` is false or there is an `env`, which Python may read as it starts.
    """

    def __init__(self, *engines, concurrent_gens=None, env=None, args=(), fork=True, **config):
        self.folder = Path(tempfile.mkdtemp(prefix="llm-"))  # tmp_path is too long for a socket
        self.config_path = self.folder / "config.yml"
        self.log_path = self.folder / "server.log"
        self.log_path.touch()
        self.allow_tracebacks = False
        self.config = {
            "host": HOST,
            "port": free_port(),
            "workers": 1,
            "data_dir": str(self.folder / "data"),
        }
        if engines:
            self.config["cluster"] = _cluster(engines, concurrent_gens)
        self.edit_config(**config)
        self.port = self.config["port"]
        self.data_dir = self.folder / self.config["data_dir"]
        self.database_path = self.folder / self.config.get(
            "database_path", self.data_dir / "llm-server.db"
        )
        self.url = f"http://{HOST}:{self.port}"
        self.ws_url = f"ws://{HOST}:{self.port}"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("LLM_SERVER_")}
        self._env = inherited | {"PYTHONUNBUFFERED": "1"} | (env or {})
        self._args = args
        self._may_fork = fork and not env
        self._trees = []
        self._clients = contextlib.ExitStack()

    # Running it

    def start(self, wait="health", timeout=40.0, *, command=None, cwd=ROOT):
        """`wait` is "health" (a 200), "port" (any answer) or None. `command` replaces `serve`."""
        env = self._env | ({"LLM_SERVER_CONFIG": str(self.config_path)} if command else {})
        command = command or self._command("serve", *self._args)
        fork = self._forks(command, cwd)
        self._trees.append(ProcessTree(command, self.log_path, env, cwd, fork=fork))
        if wait:
            is_ready = {"health": self._is_healthy, "port": self._answers}[wait]
            self.process.wait_ready(is_ready, timeout)
        return self

    @property
    def process(self):
        return self._trees[-1]

    @property
    def pid(self):
        return self.process.pid

    def terminate(self):
        """Send SIGTERM, without waiting."""
        self.process.send(signal.SIGTERM)

    def stop(self, timeout=30.0):
        """Send SIGTERM and return the exit status."""
        self.terminate()
        return self.process.wait(timeout)

    def kill(self):
        for tree in self._trees:
            tree.kill()

    def restart(self, wait="health"):
        if self.process.returncode is None:
            self.stop()
        return self.start(wait)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self.kill()
        self._clients.close()
        log = self.log()
        for folder in (scratch_folder(self.data_dir), self.folder):  # a killed server leaves both
            shutil.rmtree(folder, ignore_errors=True)
        print(f"Log of the server on port {self.port}:\n{log}")  # pytest shows it on failure
        assert self.allow_tracebacks or "Traceback" not in log, f"A traceback was logged:\n{log}"

    def edit_config(self, **keys):
        """Change keys in the file; None removes one. `cluster` may hold engines."""
        if keys.get("cluster"):
            keys["cluster"] = _cluster(keys["cluster"])
        merged = self.config | keys
        self.config = {
            key: str(value) if isinstance(value, Path) else value
            for key, value in merged.items()
            if value is not None
        }
        draft = self.config_path.with_suffix(".new")
        draft.write_text(yaml.safe_dump(self.config, sort_keys=False))
        draft.replace(self.config_path)

    def cli(self, *args, check=True, timeout=60.0):
        command = self._command(*args)
        if self._forks(command):
            done = forking.run(command, self._env, timeout)
        else:
            done = subprocess.run(
                command, capture_output=True, text=True, env=self._env, cwd=ROOT, timeout=timeout
            )
        assert not check or done.returncode == 0, f"{args} failed:\n{done.stdout}{done.stderr}"
        return done

    def add_key(self, *flags, **options):
        """`add_key(max_uses=5, admin=True)` runs `token add --max-uses 5 --admin`."""
        arguments = list(flags)
        for name, value in options.items():
            flag = "--" + name.replace("_", "-")
            arguments += [flag] if value is True else [flag, value]
        return self.cli("token", "add", *arguments).stdout.strip()

    def wait_for_key(self, key):
        """For a key that nobody announced to this server: one put in by hand, or elsewhere."""
        wait_until(
            lambda: self.on_each_worker_alone(lambda: self.get("/api/usage", key=key).ok),
            what="the server to know the new key",
            interval=0.05,
        )

    def on_every_worker(self, check):
        """Whether `check` holds on enough fresh connections in a row to have likely met each."""
        workers = self.config.get("workers", 4)
        return all(check() for _ in range(1 if workers == 1 else 12 * workers))

    def on_each_worker_alone(self, check):
        """The same for certain, where `check` needs no help from another worker."""
        if not check():
            return False
        pids = self.worker_pids() if self.config.get("workers") != 1 else []
        for pid in pids:
            with self.only_worker(pid, pids):
                if not check():
                    return False
        return True

    @contextlib.contextmanager
    def only_worker(self, pid, pids=None):
        """Freeze the other workers, so that this one takes every connection."""
        others = set(pids or self.worker_pids()) - {pid}
        try:
            _signal_each(others, signal.SIGSTOP)
            yield
        finally:
            _signal_each(others, signal.SIGCONT)

    # Calling it

    def request(self, method, path, *, ip=None, key=None, headers=None, **options):
        """One request on a fresh connection. Redirects are not followed."""
        options = {"timeout": 30, "allow_redirects": False} | options
        headers = caller_headers(ip, key, headers)
        return requests.request(method, self.url + path, headers=headers, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, json=None, **options):
        return self.request("POST", path, json=json, **options)

    def openai(self, key="no-key", *, ip=None, prefix="/openai/v1"):
        import openai  # takes a second, which most tests need not pay

        client = openai.OpenAI(
            base_url=self.url + prefix,
            api_key=key,
            default_headers=caller_headers(ip),
            max_retries=0,
            timeout=30,
            _strict_response_validation=True,
        )
        return self._clients.enter_context(client)

    # Looking inside

    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, text, timeout=15.0):
        wait_until(lambda: text in self.log(), timeout, f"{text!r} in the log")

    def stats(self):
        response = self.get("/api/stats")
        response.raise_for_status()
        return response.json()

    def wait_queue(self, *, queued=None, processing=None, timeout=10.0):
        """Wait until the stats show these counts."""
        wanted = {"queued": queued, "processing": processing}

        def shown():
            queue = self.stats()["queue"]
            return all(count in (None, queue[name]) for name, count in wanted.items())

        wait_until(shown, timeout, lambda: f"{wanted}, not {self.stats()['queue']}", 0.05)

    def wait_idle(self, timeout=10.0):
        """Wait until nothing waits or runs, and nothing of it is left in Redis."""
        client = self.redis()

        def leftovers():
            return [key for pattern in QUEUE_KEYS for key in client.keys(pattern)]

        wait_until(lambda: not leftovers(), timeout, lambda: f"Redis to drop {leftovers()}")
        self.wait_queue(queued=0, processing=0, timeout=timeout)

    def redis(self):
        url = self.config.get("redis_url") or f"unix://{self.data_dir / 'redis.sock'}"
        client = redis.Redis.from_url(url, decode_responses=True, socket_timeout=5)
        return self._clients.enter_context(client)

    def sql(self, statement, parameters=()):
        """Run a statement on the server's database, in its driver's style; rows are dicts."""
        with contextlib.closing(self._connect()) as connection:
            cursor = connection.cursor()
            cursor.execute(statement, *([parameters] if parameters else []))
            rows = [dict(row) for row in cursor.fetchall()]
            connection.commit()
            return rows

    def rows(self, count, timeout=10.0):
        """Wait for `count` rows in `prompts` and return them, oldest first. More is a failure."""

        def written():
            return self.sql("SELECT COUNT(*) AS n FROM prompts")[0]["n"]

        wait_until(
            lambda: written() >= count, timeout, lambda: f"{count} rows, not {written()}", 0.05
        )
        rows = self.sql("SELECT * FROM prompts ORDER BY timestamp")
        assert len(rows) == count, f"Expected {count} rows, found {len(rows)}."
        return rows

    def forget_rows(self):
        """Empty `prompts` once every row has arrived, so that `rows` counts from here."""
        self.wait_idle()
        wait_until(lambda: not any((self.data_dir / "journal").iterdir()))
        self.sql("DELETE FROM prompts")

    def row_of(self, result, timeout=10.0):
        """Wait for the row of a result over HTTP."""
        query = f"SELECT * FROM prompts WHERE request_id = '{result.headers['X-Request-Id']}'"
        return wait_until(lambda: self.sql(query), timeout, query, 0.05)[0]

    def worker_pids(self):
        """The processes that hold the listening socket, but for the one that forked them."""
        listeners, parents = listening_sockets(self.port), {}
        for process in self.process.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                if listeners & open_files(process.pid):
                    parents[process.pid] = process.ppid()
        return sorted(set(parents) - set(parents.values()) - {self.pid})

    def _command(self, *args):
        ours = [*itertools.takewhile(lambda word: word != "--", map(str, args))]
        return [*forking.COMMAND, *ours, "--config", self.config_path, *args[len(ours) :]]

    def _forks(self, command, cwd=ROOT):
        return self._may_fork and cwd == ROOT and command[: len(forking.COMMAND)] == forking.COMMAND

    def _connect(self):
        if mysql := self.config.get("mysql"):
            login = {"user" if key == "username" else key: value for key, value in mysql.items()}
            return pymysql.connect(**login, cursorclass=pymysql.cursors.DictCursor)
        connection = sqlite3.connect(f"{self.database_path.as_uri()}?mode=rw", uri=True, timeout=10)
        connection.row_factory = sqlite3.Row
        return connection

    def _health_status(self):
        try:
            return self.get("/health", timeout=5).status_code
        except requests.RequestException:
            return None

    def _answers(self):
        return is_listening(self.port) and self._health_status() is not None

    def _is_healthy(self):
        if not is_listening(self.port) or self._health_status() != 200:
            return False
        workers = self.config.get("workers", 1)
        all_forked = workers == 1 or len(self.worker_pids()) >= workers
        return all_forked and self.on_each_worker_alone(lambda: self._health_status() == 200)


def _signal_each(pids, signal_number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal_number)


def _cluster(engines, concurrent_gens=None):
    slots = {"concurrent_gens": concurrent_gens} if concurrent_gens else {}
    return [slots | (engine if isinstance(engine, dict) else engine.entry()) for engine in engines]
