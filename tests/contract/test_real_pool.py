"""Two real llama.cpp servers of different name, context and speed, as one model."""

import contextlib
import fcntl
import signal
import threading
from pathlib import Path

import pytest
import requests

from tests.support import real_engines
from tests.support.clients import generate, wait_until
from tests.support.fleet import Admin, address
from tests.support.processes import ProcessTree
from tests.support.real_engines import CACHE, START_SECONDS, RealEngine, require_llama
from tests.support.sharing import serving
from tests.support.waiting import background

pytestmark = [
    pytest.mark.more_engines,
    pytest.mark.xdist_group("real_llama"),
    pytest.mark.timeout(START_SECONDS + 120),
]


class Llama(RealEngine):
    def __init__(self, folder, model, context):
        super().__init__("llamacpp", folder)
        self.model, self.context = model, context

    def start(self):
        script = Path(real_engines.__file__).with_name("start-llama.sh")
        flags = ["--alias", self.model, "--ctx-size", self.context, "--parallel", 1]
        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / "llamacpp.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._tree = ProcessTree(["bash", script, self.port, *flags], self._log_path)
            self._tree.wait_ready(self._is_healthy, START_SECONDS)
        return self

    @contextlib.contextmanager
    def slowed(self):
        """Stopped for nine tenths of the time, it is the slower on a machine of any load."""
        done = threading.Event()

        def throttle():
            while not done.wait(0.01):
                self._tree.send(signal.SIGSTOP)
                done.wait(0.09)
                self._tree.send(signal.SIGCONT)

        throttling = background(throttle)
        try:
            yield
        finally:
            done.set()
            throttling.result()


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    require_llama()
    large = Llama(tmp_path_factory.mktemp("large"), "big-box", 2048)
    small = Llama(tmp_path_factory.mktemp("small"), "gaming-pc", 256)
    with contextlib.ExitStack() as stack:
        for engine in (large, small):
            stack.callback(engine.kill)
            engine.start()
        yield large, small


@pytest.fixture
def server(engines):
    with serving(*(it.entry(name=it.model, serve_as="smol", mode=None) for it in engines)) as it:
        yield it


def test_a_long_prompt_is_served_whole_by_the_large_one(server, engines):
    large, small = engines
    for engine in engines:
        assert requests.get(f"{engine.url}/v1/models").json()["data"][0]["id"] == engine.model
    assert list(server.stats()["models"]) == ["smol"]
    assert server.stats()["models"]["smol"]["context_size"] == large.context
    prompt = "The quick brown fox jumps over the lazy dog. " * 30
    tokens = server.post("/api/extra/tokencount", {"prompt": prompt}).json()["value"]
    assert tokens > small.context

    for number, api in enumerate(("kobold", "completions")):
        result = generate(server, api, prompt, ip=address(number), timeout=90, ignore_eos=True)
        row = server.row_of(result)
        assert (row["backend_url"], row["prompt_tokens"]) == (large.url, tokens)
        assert row["response_tokens"] == 5
    assert result.body["model"] == "smol"


def test_short_prompts_go_to_the_faster_once_both_are_measured(server, engines):
    large, small = engines
    admin, members = Admin(server), map(address, range(1000))

    def ask():
        options = {"max_tokens": 4, "ignore_eos": True, "temperature": 0, "timeout": 90}
        result = generate(server, "completions", "Once upon a time", ip=next(members), **options)
        return server.row_of(result)["backend_url"]

    def speeds():
        return [admin.backend(engine.model)["tokens_per_second"] for engine in engines]

    with large.slowed():
        wait_until(lambda: ask() and all(speeds()), timeout=90)
        assert [ask() for _ in range(4)] == [small.url] * 4
