import contextlib
import gc

import pytest

from tests.support.engine import Engine, Moderation
from tests.support.engine.process import EngineProcess
from tests.support.real_engines import START_SECONDS, RealEngine, require_llama, require_ollama
from tests.support.server import Server
from tests.support.services import MariaDB, Redis

pytest_plugins = ["tests.support.databases"]

# By marker. They would take the suite too near CI's time limit.
OPTIONAL = {
    "real_clients": ("--real-clients", "drive real clients"),
    "more_engines": ("--more-engines", "run real Ollama, and llama.cpp in more ways"),
    "packaging": ("--packaging", "install from a wheel and from a git URL"),
}
# One test process runs all the tests of each, so that it starts only once.
COSTLY_FIXTURES = (
    "real_llama",
    "real_llama_default",
    "real_llama_router",
    "real_ollama",
    "real_retrievers",
    "real_vllm",
    "mariadb",
)
# Groups and single tests that take 20 s or more. They start first, so that none runs on alone.
LONGEST = (
    "real_vllm",
    "mariadb",
    "keys",
    "real_llama",
    "test_start_sh_sets_up_a_fresh_copy_once_and_cleans_up_after_itself",
    "test_a_workers_memory_levels_off_over_many_different_prompts",
)


def pytest_addoption(parser):
    parser.addoption("--real-vllm", action="store_true", help="also test against real vLLM")
    for flag, what in OPTIONAL.values():
        parser.addoption(flag, action="store_true", help=f"also {what}")


def pytest_configure(config):
    for marker, (flag, _) in OPTIONAL.items():
        config.addinivalue_line("markers", f"{marker}: runs only with {flag}")


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in this same hook
def pytest_collection_modifyitems(config, items):
    for item in items:
        for marker, (flag, what) in OPTIONAL.items():
            if item.get_closest_marker(marker) and not config.getoption(flag):
                item.add_marker(pytest.mark.skip(reason=f"Pass {flag} to {what}."))
        costly = next((name for name in COSTLY_FIXTURES if _uses(item, name)), None)
        if costly and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(costly))
        if costly and costly.startswith("real_") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(START_SECONDS + 120))
    if hasattr(config, "workerinput"):  # in one process, it would only restart shared servers
        items.sort(key=_place_in_line)


def _place_in_line(item):
    """The longest, then the other groups, then the single tests, which fill the gaps."""
    group = item.get_closest_marker("xdist_group")
    name = group.args[0] if group and group.args else item.name
    return LONGEST.index(name) if name in LONGEST else len(LONGEST) + (not group)


def pytest_collection_finish():
    gc.freeze()  # what was imported and collected stays, so the collector need not look at it


def _uses(item, fixture):
    """A parameter that names the fixture counts too, for `request.getfixturevalue`."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    named = [value for value in parameters if isinstance(value, str)]
    return fixture in [*getattr(item, "fixturenames", ()), *named]


@pytest.fixture
def cleanup():
    """One stack for all, so that a server ends before whatever it was started on."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def make_engine(cleanup):
    return lambda *args, **options: cleanup.enter_context(Engine(*args, **options))


@pytest.fixture
def engine(make_engine):
    return make_engine()


@pytest.fixture
def make_engine_process(cleanup, tmp_path):
    def make(*args, **options):
        process = EngineProcess(tmp_path, *args, **options)
        cleanup.callback(process.kill)
        return process.start()

    return make


@pytest.fixture
def moderation(cleanup):
    return cleanup.enter_context(Moderation())


@pytest.fixture
def make_server(cleanup):
    def make(*engines, start=True, wait="health", **config):
        server = Server(*engines, **config)
        cleanup.callback(server.close)
        return server.start(wait) if start else server

    return make


@pytest.fixture
def server(make_server, engine):
    return make_server(engine)


@pytest.fixture
def real_redis(cleanup, tmp_path):
    service = Redis(tmp_path)
    cleanup.callback(service.kill)
    return service.start()


@pytest.fixture(scope="session")
def mariadb(tmp_path_factory):
    yield from _running(MariaDB(tmp_path_factory.mktemp("mariadb")))


@pytest.fixture
def mysql(mariadb):
    """The config's `mysql` value for a fresh database."""
    return mariadb.new_database()


@pytest.fixture(scope="session")
def real_llama(tmp_path_factory):
    require_llama()
    yield from _running(RealEngine("llamacpp", tmp_path_factory.mktemp("llama")))


@pytest.fixture(scope="session")
def real_llama_default(tmp_path_factory):
    require_llama()
    yield from _running(RealEngine("llamacpp-default", tmp_path_factory.mktemp("llama")))


@pytest.fixture(scope="session")
def real_llama_router(tmp_path_factory):
    require_llama()
    yield from _running(RealEngine("llamacpp-router", tmp_path_factory.mktemp("llama")))


@pytest.fixture(scope="session")
def real_ollama(tmp_path_factory):
    require_ollama()
    yield from _running(RealEngine("ollama", tmp_path_factory.mktemp("ollama")))


@pytest.fixture(scope="module")
def real_retrievers(tmp_path_factory):
    """MiniLM: embedding on llama.cpp, reranking on llama.cpp, and embedding on Ollama."""
    require_llama()
    require_ollama()
    setups = ("llamacpp-embedding", "llamacpp-rerank", "ollama-embedding")
    engines = [RealEngine(setup, tmp_path_factory.mktemp("minilm")) for setup in setups]
    with contextlib.ExitStack() as stack:
        for engine in engines:
            stack.callback(engine.kill)
            engine.start()
        yield engines


@pytest.fixture(scope="session")
def real_vllm(request, tmp_path_factory):
    if not request.config.getoption("--real-vllm"):
        pytest.skip("Pass --real-vllm to test against real vLLM.")
    yield from _running(RealEngine("vllm", tmp_path_factory.mktemp("vllm")))


def _running(service):
    try:
        yield service.start()
    finally:
        service.kill()
