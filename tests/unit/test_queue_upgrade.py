"""What release 1552936 left in Redis when it was killed does not hinder today's scripts."""

import json

from llm_server.queue.backends import Declaration
from tests.support.queueing import Process

POOL = [["a", 1], ["b", 1]]


def leave(client, name, backend=""):
    """The keys as that release wrote them."""
    arrival, flow = "1799999990000000", "009999 c "
    ticket = {"id": name, "request": name, "owner": "old", "model": "m", "priority": 9999}
    ticket |= {"client": "c", "holder": "c", "key": "", "cost": 500, "replaces": ""}
    ticket |= {"backends": POOL, "lane": "lane", "arrival": arrival, "backend": backend}
    client.hset("llm:tickets", name, json.dumps(ticket | {"marks": {} if backend else ["mark"]}))
    client.hset("llm:owned:old", name, backend)
    client.sadd("llm:held:c", name)
    client.hset("llm:share:m:9999:c", "used", 0)
    if backend:
        client.sadd(f"llm:slots:{backend}", name)
        client.hincrby("llm:share:m:9999:c", "pending", 500)
        client.hset("llm:homes", "mark", backend)
    else:
        turn = f"009999 {1000:016} {arrival} {name}"
        client.hset("llm:lanes", "lane", json.dumps({"model": "m", "backends": POOL}))
        client.zadd("llm:line:lane", {f"{flow}{arrival} {name} 500": 0})
        client.zadd("llm:turns:lane", {turn: 0})
        client.hset("llm:turn-of:lane", flow, turn)


def test_a_dead_owners_running_tickets_give_up_their_slots(real_redis):
    process, client = Process(real_redis), real_redis.client
    client.zadd("llm:leases", {"old": process.clock.now + 10})
    leave(client, "old-1", "a")
    leave(client, "old-2", "b")
    ticket = process.add("c", POOL, marks=["mark"])
    assert process.wait(5, preempt_after=1) == []

    process.clock.advance(6)
    process.queue.beat({})

    assert process.take_grants() == [ticket]
    assert client.hkeys("llm:tickets") == [ticket.id]
    assert client.smembers("llm:held:c") == {ticket.id}
    assert client.sunion("llm:slots:a", "llm:slots:b") == {ticket.id}
    assert client.hgetall("llm:running:m") == {"c": "1"}


def test_its_tickets_break_no_script_while_its_lease_lasts(real_redis):
    process, client = Process(real_redis), real_redis.client
    client.zadd("llm:leases", {"old": process.clock.now + 10})
    for name, backend in (("old-1", "a"), ("old-2", "b"), ("old-3", "")):
        leave(client, name, backend)

    process.queue.declare([Declaration("a", 4, learns=True)])
    assert process.add("d", POOL).backend == "a"
    process.queue.learn("a", 1, b"{}", None, surplus=2)

    process.clock.advance(11)
    process.queue.beat({})
    assert client.hkeys("llm:tickets") == list(process.tickets)
    assert client.hgetall("llm:running:m") == {"d": "1"}
