"""A real SillyTavern in Chromium. The first start installs both versions in the user's cache."""

import contextlib
import fcntl
import filecmp
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from tests.support.services import require
from tests.support.waiting import wait_until

DRIVERS = Path(__file__).with_name("drivers")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llm-server-clients"
SCRIPTS = {"1.10.0": "sillytavern-legacy.js", "1.19.0": "sillytavern.js"}


class Tavern:
    def __init__(self, driver):
        self._driver = driver
        self._answer()

    def do(self, action, **options):
        print(json.dumps({"action": action, **options}), file=self._driver.stdin, flush=True)
        return self._answer()

    def wait_for(self, text="", *, busy):
        """Wait until the reply or a pop-up shows `text`; return what the page shows then."""

        def shown():
            page = self.do("look")
            has_text = any(text in part for part in (page["reply"], *page["errors"]))
            return has_text and page["busy"] == busy and page

        return wait_until(shown, 60, lambda: f"{text!r} on the page: {self.do('look')}", 0.1)

    def _answer(self):
        line = self._driver.stdout.readline()
        assert line, "The driver exited."
        answer = json.loads(line)
        assert "problem" not in answer, answer["problem"]
        return answer


@contextlib.contextmanager
def open_tavern(version, server):
    command = [require("node"), CACHE / SCRIPTS[version], server.url + "/api"]
    env = os.environ | {"CHROMIUM": require("chromium", "chromium-browser", "google-chrome")}
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # SillyTavern keeps its data inside the install
        _install()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as driver:
            try:
                yield Tavern(driver)
            finally:
                driver.stdin.close()
                try:
                    driver.wait(20)
                except subprocess.TimeoutExpired:
                    os.killpg(driver.pid, signal.SIGKILL)


def _install():
    shutil.copytree(DRIVERS, CACHE, dirs_exist_ok=True)
    wanted, installed = CACHE / "package.json", CACHE / "installed.json"
    if not (installed.exists() and filecmp.cmp(wanted, installed, shallow=False)):
        flags = ["--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run([require("npm"), "install", *flags], cwd=CACHE, check=True)
        shutil.copy(wanted, installed)
