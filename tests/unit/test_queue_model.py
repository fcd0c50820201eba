"""The Lua scripts under random use, held to docs/scheduling.md after every step."""

import json
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from llm_server.queue.backends import Registration
from llm_server.queue.ticket import AttemptStats, Release
from tests.support.queueing import Process

SERVED_BY = {"small": "ab", "large": "bc"}  # one backend serves both
STEP = {"a": 0.2, "b": 0.02, "c": 0.1}
PRIORITY = {"u": 0, "v": 5, "w": 5, "x": 9999, "y": 9999, "z": 999999}
WITH_USERS = "w"
HELD = 5
PREEMPT_AFTER, ACTIVE_SECONDS = 3, 30
TRANSIENT_KEYS = (
    *("tickets", "slots", "line", "turn", "lanes", "running"),
    *("held", "owned", "owes", "unwritten", "inbox", "leases"),
)


@dataclass
class Failing:
    since: float  # its latest failure
    strikes: int = 0
    rest_until: float = 0
    hung: bool = False
    trials: set = field(default_factory=set)


@dataclass
class Backend:
    id: str  # its name, with a mark after it if renamed
    slots: int
    learns: bool = False
    failing: Failing | None = None


class World:
    def __init__(self, redis, seed):
        self.redis = redis
        self.random = random.Random(seed)
        self.processes = [Process(redis) for _ in range(3)]
        self.clock = self.processes[0].clock
        self.backends = {name: Backend(name, slots) for slots, name in enumerate("abc", 1)}
        self.paused = False
        self.started = {}  # by ticket id
        self.passed = {}  # by ticket id: when it first let a slot go by
        self.asked = set()  # to pause
        self.last_active = {}  # by model and client
        self.resumed = None  # the ticket that has just made way
        self.seen = Counter()

    @property
    def tickets(self):
        return [ticket for process in self.processes for ticket in process.tickets.values()]

    @property
    def queue(self):
        return self.random.choice(self.processes).queue

    def running_on(self, backend):
        return [it for it in self.tickets if it.backend[:1] == backend.id[0]]

    def pool(self, ticket):
        return [self.backends[name[0]] for name, _ in ticket.backends]

    def pick(self, wanted=lambda ticket: True):
        owned = [(one, it) for one in self.processes for it in one.tickets.values() if wanted(it)]
        return self.random.choice(owned or [(None, None)])

    def pick_backend(self):
        return self.backends[self.random.choice("abc")]

    def capacity(self, names):
        return [(self.backends[name].id, self.backends[name].slots) for name in sorted(names)]

    def some_of(self, model):
        return self.capacity(self.random.sample(SERVED_BY[model], self.random.choice((1, 2, 2, 2))))

    # Steps

    def admit(self):
        process, choose = self.random.choice(self.processes), self.random.choice
        model, client = choose(list(SERVED_BY)), choose(list(PRIORITY))
        ticket = process.ticket(
            client,
            self.some_of(model),
            model=model,
            priority=PRIORITY[client],
            cost=choose((1, 50, 5000)),
            key=choose(("", "key")),
            prefix_hashes=choose(([], ["m1", "m0"], ["m2", "m1"])),
            prompt=choose((10, 3000)),
            reply=choose((10, 200)),
            max_pass_seconds=choose((1, 30)),
            pause_cost=choose(("nothing", "refused")),
            user=f"user {len(self.tickets) % 3}" if client in WITH_USERS else "",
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

    def release(self, wanted=lambda ticket: True, stats=None):
        process, ticket = self.pick(wanted)
        for _ in range(self.random.choice((1, 1, 2)) if ticket else 0):
            process.queue.release(ticket.id, Release(self.random.randrange(3000), stats=stats))
            process.tickets.pop(ticket.id, None)

    def finish(self):
        _, ticket = self.pick(lambda it: it.backend)
        if ticket:
            backend, choose = self.backends[ticket.backend[0]], self.random.choice
            tokens, cached = choose((1, ticket.reply, ticket.reply)), choose((-1, 0, ticket.prompt))
            stats = AttemptStats(
                0.3, 0.3 + STEP[backend.id[0]] * (tokens - 1), tokens, ticket.prompt, cached
            )
            if backend.failing and self.started[ticket.id] > backend.failing.since:
                backend.failing = None
                self.seen["recovered"] += 1
            self.release(lambda it: it is ticket, stats)

    def fail_over(self):
        process, old = self.pick(lambda it: it.backend)
        if old:
            process.replace(old, self.some_of(old.model))

    def pause(self):
        process, old = self.pick(lambda it: it.id in self.asked)
        if old:
            names = [name[0] for name, _ in old.backends]
            self.resumed = process.replace(old, self.capacity(names), paused=True, spent=100)
            self.seen["resumed"] += 1

    def retarget(self):
        process, ticket = self.pick(lambda it: not it.backend)
        if ticket:
            ticket.aim_at(self.some_of(ticket.model))
            process.queue.restore([ticket])

    def outgrow(self):
        process, ticket = self.pick(lambda it: it.backend)
        if ticket:
            ticket.cost += 500
            process.queue.restore([ticket])

    def restore_again(self):
        process = self.random.choice(self.processes)
        process.queue.restore(process.tickets.values())

    def register_backends(self):
        backend, slots = self.pick_backend(), self.random.randint(1, 4)
        learns, has_returned = self.random.random() < 0.7, self.random.random() < 0.3
        self.queue.register_backends(
            [Registration(backend.id, slots, learns, has_returned=has_returned)]
        )
        backend.slots = backend.slots if learns and backend.learns else slots
        backend.learns = learns
        backend.failing = None if has_returned else backend.failing

    def rename(self):
        backend = self.pick_backend()
        former, backend.id = backend.id, backend.id[0] if backend.id[1:] else backend.id + "'"
        for process in self.processes:
            process.queue.register_backends([Registration(backend.id, former_id=former)])

    def learn(self):
        backend, slots = self.pick_backend(), self.random.randint(1, 4)
        running = self.running_on(backend)
        surplus = max(len(running) - slots, 0) if backend.learns else 0
        self.queue.learn(backend.id, slots, b"{}", None, surplus)
        backend.slots = slots if backend.learns else backend.slots

    def report_health(self):
        backend, choose = self.pick_backend(), self.random.choice
        finding, rest = choose(("failed", "hung", "answering", "blameless")), choose((0, 0, 20))
        self.queue.report_health(backend.id, finding, rest)
        now, failing = self.clock.now, backend.failing
        if finding in ("failed", "hung"):
            failing = backend.failing = failing or Failing(now)
            if now >= failing.rest_until:
                failing.strikes += 1
                failing.rest_until = now + min(2**failing.strikes, 30)
            failing.since, failing.rest_until = now, max(failing.rest_until, now + rest)
            failing.hung |= finding == "hung"
        elif failing and finding == "answering":
            failing.hung = False
        elif failing and failing.strikes == 1 and not failing.hung:
            backend.failing = None

    def schedule(self):
        self.queue.schedule(PREEMPT_AFTER)

    def let_time_pass(self):
        # An old name stands for the new one only briefly, and by then its users have moved.
        for process in self.processes:
            for ticket in list(process.tickets.values()):
                now_named = self.capacity(name[0] for name, _ in ticket.backends)
                if not ticket.backend and dict(now_named).keys() != dict(ticket.backends).keys():
                    ticket.aim_at(now_named)
                    process.queue.restore([ticket])
                    self.check()
        self.clock.advance(self.random.uniform(0.5, self.random.choice((2, 5, 40))))
        self.schedule()

    def crash(self):
        dead = self.processes.pop(self.random.randrange(3))
        self.redis.client.zadd("llm:leases", {dead.queue.owner: 0})
        self.processes[0].queue.beat({})
        assert dead.queue.beat({}) is None
        self.check()
        self.processes.append(Process(self.redis))

    def flush(self):
        self.redis.client.flushall()
        self.paused, self.passed, self.asked = True, {}, set()
        for process in self.processes:
            assert process.admit(process.ticket("u")).name == "unknown_owner"
            assert process.queue.beat({}) is None
            for ticket in process.tickets.values():
                ticket.aim_at(self.capacity(name[0] for name, _ in ticket.backends))
                ticket.backend = ticket.backend and self.backends[ticket.backend[0]].id
            process.queue.restore(process.tickets.values())
        for backend in self.backends.values():
            backend.failing = None
            self.queue.register_backends([Registration(backend.id, backend.slots, backend.learns)])

    def end_grace(self):
        self.redis.client.set("llm:paused", 0, xx=True)
        self.queue.beat({})
        self.paused = False

    # Invariants

    def check(self):
        for process in self.processes:
            process.take_grants()
        granted = [it for it in self.tickets if it.backend and it.id not in self.started]
        assert not (granted and self.paused)
        self.check_books()
        for ticket in granted:
            self.check_grant(ticket)
        self.note_activity()
        if not self.paused:
            heads = self.heads()
            held = [it for it in heads if self.may_be_held_back(it)]
            for ticket in heads:
                self.check_waiting(ticket, granted, held)
        for process in self.processes:
            while process.asked_to_pause:
                self.check_pause(*process.asked_to_pause.pop())
        self.resumed = None

    def check_books(self):
        """What Redis counts and lists is what the processes hold."""
        client, tickets = self.redis.client, self.tickets
        lines, pending, counts = defaultdict(set), Counter(), defaultdict(Counter)
        for it in tickets:
            if it.backend:
                saved = json.loads(client.hget("llm:tickets", it.id)).get("saved", 0)
                assert saved <= it.prompt
                pending[f"llm:share:{it.model}:{it.priority}:{it.client}"] += it.cost - saved
                counts[it.model][it.client] += 1
            else:
                lines[it.lane].add(it.id)

        read = client.pipeline(transaction=False).hkeys("llm:tickets").hkeys("llm:lanes")
        for backend in self.backends.values():
            read.smembers(f"llm:slots:{backend.id}")
        for model in SERVED_BY:
            read.hgetall(f"llm:running:{model}")
        for share in pending:
            read.hget(share, "pending")
        for lane in lines:
            read.zrange(f"llm:line:{lane}", 0, -1).zrange(f"llm:turns:{lane}", 0, -1)
        found = iter(read.execute())

        assert set(next(found)) == {it.id for it in tickets}
        assert set(next(found)) == set(lines)
        for backend in self.backends.values():
            assert next(found) == {it.id for it in self.running_on(backend)}
        for model in SERVED_BY:
            assert {name: int(count) for name, count in next(found).items()} == counts[model]
        for cost in pending.values():
            assert int(next(found)) == cost
        heads = {it.id for it in self.heads()}
        for ids in lines.values():
            assert {entry.split()[3] for entry in next(found)} == ids
            assert sorted(turn.split()[3] for turn in next(found)) == sorted(ids & heads)

    def check_grant(self, ticket):
        backend = self.backends[ticket.backend[0]]
        self.started[ticket.id] = self.clock.now
        self.seen["granted"] += 1
        self.seen["granted by its old name"] += ticket.backend != backend.id
        assert ticket.backend in dict(ticket.backends)
        assert len(self.running_on(backend)) <= backend.slots
        if backend.failing:
            assert self.is_fit_for(ticket, backend)
            is_last_resort = all(it.failing for it in self.pool(ticket))
            if backend.failing.hung or not is_last_resort:
                backend.failing.trials.add(ticket.id)
            self.seen["last resort" if is_last_resort else "trial"] += 1

    def check_waiting(self, ticket, granted, held):
        """It needs a reason for each slot that is free, or that a worse priority has just got."""
        pool = self.pool(ticket)
        free = [it for it in pool if len(self.running_on(it)) < it.slots]
        self.seen["kept off a failing backend"] += any(
            not self.is_fit_for(ticket, it) for it in free
        )
        idle = [it for it in free if self.is_sure_for(ticket, it)]
        worse = [it for it in granted if it.priority > ticket.priority]
        lost = [self.backends[it.backend[0]] for it in worse if ticket is not self.resumed]
        lost = [it for it in lost if it in pool and not it.failing]
        if idle and ticket in held:
            self.seen["headroom"] += 1
            idle = []
        if idle:
            # What a better priority may not take is not kept for this one.
            better = [
                it for other in held if other.priority < ticket.priority for it in self.pool(other)
            ]
            idle = [it for it in idle if it not in better]
            self.seen["behind a better priority's headroom"] += not idle
        if idle or lost:
            assert any(it not in free and it not in lost for it in pool)
            assert len(pool) > 1 and int(ticket.arrival), "one that has failed is not choosy"
            assert (
                self.clock.now - self.passed.setdefault(ticket.id, self.clock.now)
                < ticket.max_pass_seconds
            )
            self.seen["let a worse priority by" if lost else "patient"] += 1

    def check_pause(self, ticket, only_unstarted):
        assert ticket.pause_cost != "refused" and ticket.backend and ticket.id not in self.asked
        self.asked.add(ticket.id)
        backend = self.backends[ticket.backend[0]]
        if only_unstarted:
            assert backend.learns and len(self.running_on(backend)) > backend.slots
            self.seen["called back"] += 1
            return
        due = self.clock.now - PREEMPT_AFTER
        waiters = [
            it for it in self.heads() if backend in self.pool(it) and int(it.arrival) / 1e6 <= due
        ]
        if any(it.priority < ticket.priority for it in waiters):
            self.seen["paused for a better priority"] += 1
        else:
            rivals = {it.client for it in waiters if it.priority == ticket.priority}
            assert rivals - {ticket.client} and self.started[ticket.id] <= due
            self.seen["paused for another client"] += 1

    def heads(self):
        """Each client's oldest in each lane. The others may wait just because it does."""
        waiting = [it for it in self.tickets if not it.backend]
        waiting.sort(key=self.place_in_line, reverse=True)
        return list({(it.lane, it.client): it for it in waiting}.values())

    def place_in_line(self, ticket):
        """Where users take turns, a rank stands for the arrival."""
        stored = json.loads(self.redis.client.hget("llm:tickets", ticket.id)) if ticket.user else {}
        return stored.get("rank", ticket.arrival), ticket.id

    def is_fit_for(self, ticket, backend):
        if not (failing := backend.failing):
            return True
        on_trial = any(it.id in failing.trials for it in self.running_on(backend))
        if all(it.failing for it in self.pool(ticket)):
            return not (failing.hung and on_trial)
        return not (on_trial or ticket.replaces or self.clock.now < failing.rest_until)

    def is_sure_for(self, ticket, backend):
        """Whatever began on a failing backend may be counted as its trial."""
        if not (failing := backend.failing):
            return True
        if not failing.hung and all(it.failing for it in self.pool(ticket)):
            return True
        return self.is_fit_for(ticket, backend) and not self.running_on(backend)

    def note_activity(self):
        present = {(it.model, it.client) for it in self.tickets}
        for user, until in self.last_active.items():
            if until == math.inf:
                self.last_active[user] = self.clock.now + ACTIVE_SECONDS
        self.last_active |= dict.fromkeys(present, math.inf)

    def may_be_held_back(self, ticket):
        mine = (it for it in self.tickets if (it.model, it.client) == (ticket.model, ticket.client))
        others = sum(
            model == ticket.model
            and client != ticket.client
            and PRIORITY[client] <= ticket.priority
            for (model, client), until in self.last_active.items()
            if until >= self.clock.now
        )
        pool = [it for it in self.pool(ticket) if not it.failing] or self.pool(ticket)
        free = sum(max(it.slots - len(self.running_on(it)), 0) for it in pool)
        kept = min(math.ceil(math.sqrt(others)), sum(it.slots for it in pool) // 2)
        return kept > 0 and free <= kept and any(it.backend for it in mine)


RULES = (
    *("running", "waiting", "held", "granted", "granted by its old name"),
    *("trial", "last resort", "recovered", "kept off a failing backend"),
    *("headroom", "behind a better priority's headroom", "patient", "let a worse priority by"),
    *("paused for a better priority", "paused for another client", "called back", "resumed"),
)


def play(redis, seed, length):
    redis.client.flushall()
    world = World(redis, seed)
    steps = {
        world.finish: 26,
        world.release: 8,
        world.let_time_pass: 10,
        world.end_grace: 6,
        world.report_health: 4,
        world.learn: 4,
        **dict.fromkeys((world.pause, world.fail_over, world.register_backends, world.retarget), 3),
        **dict.fromkeys((world.admit_again, world.restore_again, world.outgrow), 1),
        **dict.fromkeys((world.schedule, world.rename), 1),
        **dict.fromkeys((world.crash, world.flush), 0.3),
    }
    for number in range(length):
        steps[world.admit] = 55 if number % 200 < 100 else 22  # a long queue, then a short one
        world.random.choices(list(steps), steps.values())[0]()
        world.check()
    for process in world.processes:
        process.queue.leave()

    prefixes = tuple(f"llm:{name}" for name in TRANSIENT_KEYS)
    assert [key for key in redis.client.scan_iter() if key.startswith(prefixes)] == []
    return world.seen


def test_every_rule_holds_under_random_use(real_redis):
    seen = sum((play(real_redis, seed, 1000) for seed in (3, 6, 11)), Counter())

    assert [rule for rule in RULES if seen[rule] < 3] == []
