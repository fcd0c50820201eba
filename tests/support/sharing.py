"""One server for all the tests of a module that need no config of their own."""

import contextlib

import pytest

from tests.support.engine import Engine
from tests.support.server import Server


def shared_server(engine_options=None, *, fresh_rows=False, **config):
    """Returns the fixtures `engine` and `server`. Each test finds the engine with no script.

    With `fresh_rows`, it also finds `prompts` empty.
    """
    running = []

    @pytest.fixture
    def engine(request):
        if not running:
            stack = contextlib.ExitStack()
            request.node.getparent(pytest.Module).addfinalizer(stack.close)
            stack.callback(running.clear)
            stand_in = stack.enter_context(Engine(**engine_options or {}))
            running.extend([stand_in, stack.enter_context(serving(stand_in, **config))])
        running[0].reset()
        return running[0]

    @pytest.fixture
    def server(engine):
        if fresh_rows:
            running[1].forget_rows()
        return running[1]

    return engine, server


@contextlib.contextmanager
def serving(*engines, **config):
    """`make_server`, for fixtures of a wider scope."""
    with contextlib.closing(Server(*engines, **config)) as server:
        yield server.start()
