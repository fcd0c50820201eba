"""Slices and admission on real llama.cpp, and on real vLLM with a small KV cache."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.dialects import ask, user
from tests.support.fleet import Admin
from tests.support.real_engines import START_SECONDS, RealEngine, require_llama
from tests.support.sharing import serving
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.more_engines,
    pytest.mark.xdist_group("real_vllm"),
    pytest.mark.timeout(START_SECONDS + 1000),  # On two cores vLLM reads 35 tokens a second.
]

MEMORY = {"llamacpp-long": 16_384, "vllm-small": 12_288}  # Two sessions fit in each.
WORDS = ("ferry", "island", "north", "harbour", "rain", "boat", "tide", "stone")


def story(seed):
    return [user(" ".join(random.Random(seed).choices(WORDS, k=4400)))]


@pytest.fixture(scope="module", params=MEMORY)
def served(request, tmp_path_factory):
    if request.param == "vllm-small" and not request.config.getoption("--real-vllm"):
        pytest.skip("Real vLLM needs --real-vllm.")
    require_llama()
    engine = RealEngine(request.param, tmp_path_factory.mktemp("engine"))
    request.addfinalizer(engine.kill)
    with serving(engine.start().entry(mode=None), silence_timeout=120) as server:
        yield server, Admin(server), MEMORY[request.param]


def test_a_chat_is_answered_while_a_long_prompt_is_read_and_the_slices_are_kept(served):
    server, admin, memory = served
    assert ask(server, "chat", "Hello " * 300, max_tokens=2, ip="10.0.0.1").status == 200
    with ThreadPoolExecutor() as pool:
        long = pool.submit(ask, server, "chat", story(1), max_tokens=2, ip="10.0.0.2", timeout=300)
        server.wait_queue(processing=1)

        chat = ask(server, "chat", "Hi", max_tokens=2, ip="10.0.0.1", timeout=300)

        assert (chat.status, long.done()) == (200, False)
        assert long.result().status == 200
    (record,) = server.redis().hvals("llm:backends")
    assert "doubts" not in record
    assert admin.backend("backend-1")["memory"]["size"] == memory


def test_a_third_session_waits_for_memory_and_all_are_served(served):
    server, admin, _ = served

    def session(seed):
        fields = {"max_tokens": 30, "ignore_eos": True, "ip": f"10.0.1.{seed}", "timeout": 900}
        return ask(server, "chat", story(seed), **fields)

    with ThreadPoolExecutor() as pool:
        answers = pool.map(session, (2, 3, 4))

        wait_until(lambda: admin.backend("backend-1")["memory"]["waiting"] == 1, 200, interval=0.2)
        assert admin.backend("backend-1")["memory"]["sessions"] == 2
        assert [answer.status for answer in answers] == [200] * 3
