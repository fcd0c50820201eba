"""Conversations return to the backend that has their prefix, through real servers."""

import random
from collections import Counter

import psutil

from tests.support.clients import generate


def test_a_workers_memory_levels_off_over_many_different_prompts(make_server, make_engine):
    # The context is small enough that every prompt also goes to the tokenizer.
    server = make_server(make_engine(context=4096), make_engine(context=4096), log_level="warning")
    worker = psutil.Process(*server.worker_pids())
    rng = random.Random(0)

    def memory_after(count):
        for _ in range(count):
            prompt = rng.randbytes(4096).hex()
            assert generate(
                server, prompt=prompt, max_tokens=1, ip=f"10.0.{rng.randrange(256)}.1"
            ).text
        return worker.memory_info().rss

    warm = memory_after(500)
    assert memory_after(1000) - warm < 4 << 20  # half of what keeping the prompts would take


def test_a_conversation_stays_on_its_engine_across_workers(make_server, make_engine):
    engines = [make_engine(), make_engine()]
    server = make_server(*engines, workers=2)
    prompts = dict.fromkeys(("ann", "bob", "cat", "dan"), "The shared preset.\n")

    for turn in range(4):
        for name in prompts:
            prompts[name] += f"{name}: turn {turn}\n"
            generate(server, prompt=prompts[name] + "Bot:")

    for engine in engines:
        speakers = Counter(prompt.split("\n")[1][:3] for prompt in engine.prompts)
        assert list(speakers.values()) == [4, 4]
