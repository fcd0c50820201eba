"""Drives the queue's scripts directly, with no server."""

from itertools import count

from llm_server.queue.priority_queue import PriorityQueue
from llm_server.queue.ticket import Limits, Release, Ticket


class Process:
    """Stands for one server process, with tickets but no requests."""

    def __init__(self, redis):
        self.redis = redis.client
        self.queue = PriorityQueue(redis.url, lease=600, grace=300)
        self.queue.restore(first_start=True)
        self.tickets = {}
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

    def release(self, ticket, cost=None):
        """Returns this process's tickets that got a slot because of it."""
        self.queue.release(ticket.id, Release(ticket.cost if cost is None else cost))
        self.tickets.pop(ticket.id, None)
        return self.take_grants()

    def take_grants(self):
        granted = []
        while self.redis.llen(f"llm:inbox:{self.queue.owner}"):
            message = self.queue.receive()
            if ticket := self.tickets.get(message["grant"]):
                ticket.backend = message["backend"]
                granted.append(ticket)
        return granted

    @property
    def running(self):
        return [ticket for ticket in self.tickets.values() if ticket.backend]
