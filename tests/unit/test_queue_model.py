"""The Lua scripts under random use, held to the queue's invariants after every step."""

import random
from collections import Counter

import pytest

from llm_server.queue.ticket import Release
from tests.support.queueing import Process

SLOTS = {"a": 1, "b": 2, "c": 3}
SERVED_BY = {"small": "ab", "large": "bc"}  # one backend serves both
HELD = 6
TRANSIENT_KEYS = ("tickets", "slots", "line", "turn", "lanes", "held", "owned", "owes", "unwritten")


class World:
    def __init__(self, redis, seed):
        self.redis = redis
        self.random = random.Random(seed)
        self.processes = [Process(redis) for _ in range(3)]
        self.paused = False
        self.seen = Counter()

    @property
    def tickets(self):
        return [ticket for process in self.processes for ticket in process.tickets.values()]

    def pick(self):
        process = self.random.choice(self.processes)
        return process, self.random.choice([*process.tickets.values()] or [None])

    def backends(self, model):
        names = self.random.sample(SERVED_BY[model], self.random.choice((1, 2, 2)))
        return [(name, SLOTS[name]) for name in sorted(names)]

    def admit(self):
        process, choose = self.random.choice(self.processes), self.random.choice
        model, client = choose(list(SERVED_BY)), choose("uvwxyz")
        ticket = process.ticket(
            client,
            self.backends(model),
            model=model,
            priority=choose((0, 5, 9999, 999999)),
            cost=choose((1, 50, 5000)),
            key=choose(("", "key")),
            marks=choose(([], ["m1", "m0"], ["m2", "m1"])),
        )
        held = sum(other.holder == client for other in self.tickets)
        verdict = process.admit(ticket, held=HELD)
        assert (verdict.name == "held") == (held >= HELD)
        self.seen[verdict.name] += 1

    def admit_again(self):
        process, ticket = self.pick()
        if ticket:
            before = (ticket.arrival, ticket.backend)
            process.admit(ticket, held=0)
            assert (ticket.arrival, ticket.backend) == before

    def release(self):
        process, ticket = self.pick()
        for _ in range(self.random.choice((1, 1, 2)) if ticket else 0):
            process.queue.release(ticket.id, Release(self.random.randrange(3000)))
            process.tickets.pop(ticket.id, None)

    def fail_over(self):
        process, old = self.pick()
        if old and old.backend:
            fields = {"model": old.model, "priority": old.priority, "key": old.key}
            new = process.ticket(old.client, self.backends(old.model), replaces=old.id, **fields)
            new.request = old.request
            del process.tickets[old.id]
            assert process.admit(new, held=0).arrival

    def retarget(self):
        process, ticket = self.pick()
        if ticket and not ticket.backend:
            ticket.aim_at(self.backends(ticket.model))
            process.queue.restore([ticket])

    def restore_again(self):
        process = self.random.choice(self.processes)
        process.queue.restore(process.tickets.values())

    def crash(self):
        dead = self.processes.pop(self.random.randrange(3))
        self.redis.client.zadd("llm:leases", {dead.queue.owner: 0})
        self.processes[0].queue.beat({})
        assert dead.queue.beat({}) is None
        self.processes.append(Process(self.redis))

    def flush(self):
        self.redis.client.flushall()
        for process in self.processes:
            assert process.admit(process.ticket("u")).name == "unknown_owner"
            assert process.queue.beat({}) is None
            process.queue.restore(process.tickets.values())
        self.paused = True

    def end_pause(self):
        self.redis.client.set("llm:paused", 0, xx=True)
        self.processes[0].queue.beat({})
        self.paused = False

    def check(self):
        granted = [ticket for process in self.processes for ticket in process.take_grants()]
        assert not (granted and self.paused)
        self.seen["granted"] += len(granted)
        client = self.redis.client
        assert set(client.hkeys("llm:tickets")) == {ticket.id for ticket in self.tickets}
        free = set()
        for name, slots in SLOTS.items():
            running = {ticket.id for ticket in self.tickets if ticket.backend == name}
            assert client.smembers(f"llm:slots:{name}") == running
            assert len(running) <= slots
            free |= {name} if len(running) < slots else set()
        for ticket in self.tickets:
            usable = dict(ticket.backends).keys()
            assert ticket.backend in usable if ticket.backend else self.paused or not usable & free
            if not ticket.backend:
                passed_by = [other for other in granted if other.backend in usable]
                assert all(other.priority <= ticket.priority for other in passed_by)


@pytest.mark.parametrize("seed", range(4))
def test_slots_are_never_overfilled_nor_left_idle(real_redis, seed):
    world = World(real_redis, seed)
    steps = {
        world.admit: 45,
        world.release: 30,
        world.admit_again: 5,
        world.fail_over: 5,
        world.retarget: 5,
        world.restore_again: 3,
        world.end_pause: 6,
        world.crash: 1,
        world.flush: 1,
    }

    for step in world.random.choices(list(steps), steps.values(), k=1000):
        step()
        world.check()
    for process in world.processes:
        process.queue.leave()

    assert all(world.seen[name] > 5 for name in ("running", "waiting", "held", "granted"))
    prefixes = tuple(f"llm:{name}" for name in TRANSIENT_KEYS)
    assert [key for key in real_redis.client.scan_iter() if key.startswith(prefixes)] == []
