"""A key's limits outlive Redis and the server."""

import pytest

from tests.support.clients import begin, generate


@pytest.fixture
def spend(engine):
    """Issues a key for each limit, good for three requests, and uses each twice."""
    engine.reply("Hi", usage=(9, 1))

    def spend(server):
        limits = ({"max_uses": 3}, {"daily_tokens": 30}, {"rpm": 3})
        keys = [server.add_key(**limit) for limit in limits]
        assert {generate(server, key=key).status for key in keys * 2} == {200}
        return keys

    return spend


def what_is_left(server, keys):
    return [[generate(server, key=key).status for _ in range(2)] for key in keys]


ONE_EACH = [[200, 403], [200, 429], [200, 429]]


def test_limits_survive_a_restart_of_redis(make_server, engine, real_redis, spend):
    server = make_server(engine, redis_url=real_redis.url, workers=2)
    keys = spend(server)

    real_redis.restart()

    assert what_is_left(server, keys) == ONE_EACH


def test_a_request_in_progress_still_counts_after_redis_restarts(make_server, engine, real_redis):
    server = make_server(engine, redis_url=real_redis.url, workers=2)
    key = server.add_key(max_uses=1)
    gate = engine.hold(times=1)
    running = begin(server, key=key)
    gate.wait()

    real_redis.restart()

    assert {generate(server, key=key).status for _ in range(10)} == {403}
    gate.release()
    assert running.finish().status == 200
    assert generate(server, key=key).status == 403


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_limits_survive_a_restart_of_the_server(server, spend, end):
    keys = spend(server)

    getattr(server, end)()
    server.start()

    assert what_is_left(server, keys) == ONE_EACH
