"""Drives the queue's scripts directly, with no server, on a clock that the test moves."""

import hashlib
import heapq
import json
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count

from llm_server.queue.backends import Registration
from llm_server.queue.connection import RedisClient
from llm_server.queue.priority_queue import PriorityQueue
from llm_server.queue.shared_store import SharedStore
from llm_server.queue.ticket import AttemptStats, Limits, Release, Ticket, cost_of

_REAL_TIME = b"call('TIME')"
_GIVEN_TIME = b"{ string.match(table.remove(ARGV), '(%d+) (%d+)') }"


class Clock:
    """Shared by the processes of one Redis. Real time does not move it, so a run can be repeated
    on a busy machine."""

    def __init__(self, redis):
        self._client = redis.client
        self._microseconds = 1_800_000_000 * 10**6
        self.owners = count()

    @property
    def now(self):
        return self._microseconds / 1e6

    def tick(self):
        self._microseconds += 100  # the finest that Redis's JSON keeps of a time
        return "{} {}".format(*divmod(self._microseconds, 10**6))

    def advance(self, seconds):
        self._microseconds += 100 * round(seconds * 10**4)
        if seconds >= 0.4:  # this key expires by Redis's own clock
            self._client.delete("llm:pausing")


class _ClockedClient(RedisClient):
    """The same scripts, told the time in a last argument."""

    def __init__(self, url, clock):
        super().__init__(url)
        self.owner, self._clock = f"owner{next(clock.owners)}", clock
        for name, (_, source) in self.scripts.items():
            assert source.count(_REAL_TIME) == 1
            source = source.replace(_REAL_TIME, _GIVEN_TIME)
            self.scripts[name] = hashlib.sha1(source).hexdigest(), source

    def run(self, script, *arguments):
        return super().run(script, *arguments, self._clock.tick())


class Process:
    """Stands for one server process, with tickets but no requests."""

    def __init__(self, redis):
        self.redis = redis.client
        self.clock = vars(redis).setdefault("clock", Clock(redis))
        client = _ClockedClient(redis.url, self.clock)
        self.queue, self.store = PriorityQueue(client, lease=10**6), SharedStore(client)
        self.queue.restore(first_start=True)
        self.tickets = {}
        self.asked_to_pause = []  # (ticket, whether only if it has not begun)
        self._numbers = count()

    def ticket(self, client, backends=(("gpu", 2),), *, model="m", priority=9999, **fields):
        name = f"{self.queue.owner}-{next(self._numbers)}"
        ticket = Ticket(name, name, self.queue.owner, model, priority, client, client, **fields)
        ticket.aim_at(list(backends))
        return ticket

    def admit(self, ticket, **limits):
        verdict = self.queue.admit(ticket, Limits(**{"waiting": 10**6} | limits))
        if verdict.arrival:
            ticket.arrival = verdict.arrival
            ticket.backend = verdict.detail if verdict.name == "running" else ""
            self.tickets[ticket.id] = ticket
        return verdict

    def add(self, *args, **fields):
        self.admit(ticket := self.ticket(*args, **fields))
        return ticket

    def replace(self, old, backends=None, **fields):
        """As after a failure or, with `paused`, a pause."""
        kept = ("model", "priority", "key", "cost", "prompt", "reply", "pause_cost", "user")
        fields = {name: getattr(old, name) for name in kept} | fields
        new = self.ticket(old.client, backends or old.backends, replaces=old.id, **fields)
        new.request = old.request
        del self.tickets[old.id]
        assert self.admit(new, held=0).arrival
        return new

    def release(self, ticket, cost=None, stats=None):
        """Returns this process's tickets that got a slot because of it."""
        self.queue.release(ticket.id, Release(ticket.cost if cost is None else cost, stats=stats))
        self.tickets.pop(ticket.id, None)
        return self.take_grants()

    def wait(self, seconds, preempt_after=0):
        """Returns this process's tickets that have a slot when that time has passed."""
        self.clock.advance(seconds)
        self.queue.schedule(preempt_after)
        return self.take_grants()

    def take_grants(self):
        granted, inbox = [], f"llm:inbox:{self.queue.owner}"
        if messages := self.redis.lrange(inbox, 0, -1):
            self.redis.delete(inbox)
        for message in map(json.loads, messages):
            if "pause" in message:
                ticket = self.tickets[message["pause"]]
                self.asked_to_pause.append((ticket, message["only_unstarted"]))
            elif ticket := self.tickets.get(message["grant"]):
                ticket.backend = message["backend"]
                granted.append(ticket)
        return granted

    def measure(self, backend, step, prefill=1e-4):
        """Has an idle backend show its seconds per token, of a reply and of a prompt."""
        first_token = 1000 * prefill
        stats = AttemptStats(
            first_token, first_token + 100 * step, tokens=101, prompt=1000, cached=0
        )
        self.release(self.add("measuring", [(backend, 1)], model="measuring"), stats=stats)

    @property
    def running(self):
        return [ticket for ticket in self.tickets.values() if ticket.backend]


@dataclass
class Engine:
    slots: int
    step: float = 0.02  # seconds for a token of a reply
    prefill: float = 1e-4  # and for an uncached token of a prompt
    chats: int = 100  # that its cache holds
    cache: OrderedDict = field(default_factory=OrderedDict)

    def run(self, ticket):
        chat = ticket.prefix_hashes[0] if ticket.prefix_hashes else None
        cached = min(self.cache.pop(chat, 0), ticket.prompt)
        if chat:
            self.cache[chat] = ticket.prompt
        if len(self.cache) > self.chats:
            self.cache.popitem(last=False)
        first_token = self.step + self.prefill * (ticket.prompt - cached)
        seconds = first_token + self.step * (ticket.reply - 1)
        return AttemptStats(first_token, seconds, ticket.reply, ticket.prompt, cached)


@dataclass
class Turn:
    ticket: Ticket
    sent: float
    then: object  # called when it has ended
    waited: float = 0
    stats: AttemptStats | None = None


class Fleet:
    """Simulated engines behind the real queue. `turns` are those begun, in that order."""

    SCHEDULE_SECONDS = 0.5

    def __init__(self, redis, **engines):
        self.process, self.engines, self.turns = Process(redis), engines, []
        self.clock, self.waiting = self.process.clock, {}
        self._events, self._order = [], count()
        self.process.queue.register_backends(
            [Registration(name, it.slots) for name, it in engines.items()]
        )
        self._schedule()

    def send(self, client, prompt=100, reply=50, chat=None, then=None, **fields):
        backends = [(name, engine.slots) for name, engine in self.engines.items()]
        fields |= {"cost": cost_of(prompt, reply), "prefix_hashes": [chat] if chat else []}
        ticket = self.process.add(client, backends, prompt=prompt, reply=reply, **fields)
        turn = self.waiting[ticket.id] = Turn(ticket, self.clock.now, then)
        self._begin([ticket] * bool(ticket.backend) + self.process.take_grants())
        return turn

    def keep_sending(self, client, pause=0, **fields):
        """One request at a time, for ever."""
        self.send(
            client,
            then=lambda: self.after(pause, lambda: self.keep_sending(client, pause, **fields)),
            **fields,
        )

    def after(self, seconds, event):
        heapq.heappush(self._events, (self.clock.now + seconds, next(self._order), event))

    def run(self, seconds):
        """Returns the turns that began meanwhile."""
        end, before = self.clock.now + seconds, len(self.turns)
        while self._events[0][0] <= end:
            at, _, event = heapq.heappop(self._events)
            self.clock.advance(max(at - self.clock.now, 0))
            event()
        return self.turns[before:]

    def _schedule(self):
        if self.waiting:
            self._begin(self.process.wait(0))
        self.after(self.SCHEDULE_SECONDS, self._schedule)

    def _begin(self, tickets):
        for ticket in tickets:
            turn = self.waiting.pop(ticket.id)
            turn.waited = self.clock.now - turn.sent
            turn.stats = self.engines[ticket.backend].run(ticket)
            self.turns.append(turn)
            self.after(turn.stats.seconds, lambda turn=turn: self._end(turn))

    def _end(self, turn):
        self._begin(self.process.release(turn.ticket, stats=turn.stats))
        if turn.then:
            turn.then()
