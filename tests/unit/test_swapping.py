"""When an engine that holds one model at a time changes models, on the real scripts."""

import json
import re

import pytest

from llm_server.queue.backends import Registration
from tests.support.queueing import Process

STAMP = re.compile(r"\b1\d{15}\b")  # an arrival, in microseconds


class Swapper:
    """One engine, whose time passes only when the test says so."""

    def __init__(self, redis, slots=1):
        self.process, self.redis, self.slots = Process(redis), redis.client, slots
        self.register_backends()

    def register_backends(self, loaded=None, probed_ago=0):
        fields = {"swaps": True, "loaded": loaded, "probed_ago": probed_ago}
        self.process.queue.register_backends([Registration("gpu", self.slots, **fields)])
        self.process.take_grants()

    def add(self, models, **fields):
        backends = [("gpu", self.slots)]
        return [self.process.add(f"of-{it}", backends, model=it, **fields) for it in models]

    @property
    def running(self):
        return "".join(sorted(ticket.model for ticket in self.process.running))

    def finish_one(self):
        """Returns what runs then."""
        self.process.release(self.process.running[0])
        return self.running

    def first_starts(self, seconds):
        """When each model first runs, with replies of a second."""
        starts = {}
        for second in range(seconds):
            starts.setdefault(self.running, second)
            self.pass_time(1)
            self.finish_one()
        return starts

    def pass_time(self, seconds):
        """Moves every time that swapping reads into the past."""
        redis = self.redis

        def earlier(text):
            return STAMP.sub(lambda found: str(int(found[0]) - seconds * 10**6), text)

        for key in [*redis.keys("llm:line:*"), *redis.keys("llm:turns:*")]:
            members = redis.zrange(key, 0, -1)
            redis.delete(key)
            redis.zadd(key, dict.fromkeys(map(earlier, members), 0))
        for key in redis.keys("llm:turn-of:*"):
            redis.hset(key, mapping={k: earlier(it) for k, it in redis.hgetall(key).items()})
        for name, stored in redis.hgetall("llm:tickets").items():
            ticket = json.loads(stored)
            redis.hset("llm:tickets", name, stored.replace(it := ticket["arrival"], earlier(it)))
        record = json.loads(redis.hget("llm:backends", "gpu"))
        record |= {it: record[it] - seconds for it in ("switched_at", "used_at") if it in record}
        record["left_at"] = {k: at - seconds for k, at in record.get("left_at", {}).items()}
        redis.hset("llm:backends", "gpu", json.dumps(record))


@pytest.fixture
def gpu(real_redis):
    return Swapper(real_redis)


def test_the_loaded_models_work_goes_first_and_then_the_longest_waiting(gpu):
    gpu.add("ABABAC")

    assert [gpu.finish_one() for _ in range(6)] == ["A", "A", "B", "B", "C", ""]


def test_another_model_waits_30_seconds_and_the_running_replies(real_redis):
    gpu = Swapper(real_redis, slots=2)
    gpu.add("AAAAAAB")

    gpu.pass_time(27)
    assert gpu.finish_one() == "AA"

    gpu.pass_time(3)
    assert [gpu.finish_one(), gpu.finish_one()] == ["A", "B"]
    assert gpu.finish_one() == "AA"


def test_a_model_that_gave_way_waits_a_whole_turn(gpu):
    gpu.add("AAABBB")
    gpu.pass_time(30)
    assert gpu.finish_one() == "B"

    gpu.pass_time(27)
    assert gpu.finish_one() == "B"

    gpu.pass_time(3)
    assert gpu.finish_one() == "A"


@pytest.mark.parametrize("backlog", [1, 8, 14, 40])
@pytest.mark.parametrize("others", ["BC", "BCD"])
def test_the_last_of_several_models_waits_no_longer(gpu, backlog, others):
    gpu.add("A" * backlog + others * 35)

    starts = gpu.first_starts(32)

    assert "".join(starts) == f"A{others}"


def test_overdue_models_still_get_every_slot_for_their_load(real_redis):
    gpu = Swapper(real_redis, slots=3)
    gpu.add("ABBBCCC")

    gpu.pass_time(100)

    assert gpu.finish_one() == "BBB"


def test_a_better_priority_does_not_wait_for_its_turn(gpu):
    gpu.add("AA")
    gpu.add("B", priority=1)

    assert gpu.finish_one() == "B"


def test_a_worse_priority_gets_its_turn_too(gpu):
    gpu.add("AAA", priority=1)
    gpu.add("B")
    assert gpu.finish_one() == "A"

    gpu.pass_time(30)

    assert gpu.finish_one() == "B"


def test_a_switch_that_nobody_wants_any_more_holds_up_nothing(real_redis):
    gpu = Swapper(real_redis, slots=2)
    _, leaving = gpu.add("AB")
    gpu.pass_time(30)
    gpu.add("A")
    assert gpu.running == "A"

    gpu.process.release(leaving)

    assert gpu.running == "AA"


def test_only_a_probe_since_the_last_load_says_what_is_loaded(real_redis):
    gpu = Swapper(real_redis, slots=2)
    gpu.add("AB")
    gpu.pass_time(5)

    gpu.register_backends(["A", "B"], probed_ago=10)
    assert gpu.running == "A"

    gpu.register_backends(["B"])  # A has yet to push it out
    assert gpu.running == "A"

    gpu.register_backends(["A", "B"])
    assert gpu.running == "AB"
