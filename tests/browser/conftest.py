import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.engine import Engine
from tests.support.services import require
from tests.support.sharing import serving

PATIENCE_MS = 20_000
TIERS = {"guest": {"priority": 300, "daily_tokens": 5000}}


# Not for the session: while Playwright runs, no other test can start an event loop.
@pytest.fixture(scope="module")
def browser():
    program = require("chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-background-networking", "--no-proxy-server"]
        )


@pytest.fixture(scope="module")
def engine():
    with Engine() as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with serving(engine, concurrent_gens=1, tiers=TIERS) as server:
        yield server


@pytest.fixture
def page(browser, server):
    """Fails its test on an error in a script, a breach of the policy, or a call to another host."""
    problems = []

    def note(text, is_problem):
        if is_problem:
            problems.append(text)

    with browser.new_context(base_url=server.url) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda line: note(line.text, "Content Security Policy" in line.text))
        page.on("request", lambda sent: note(sent.url, not sent.url.startswith(server.url)))
        yield page
    assert problems == []


@pytest.fixture(scope="module")
def admin_key(server):
    return server.add_key(admin=True, name="the admin")


@pytest.fixture
def admin(page, server, admin_key):
    """Signed in, on Live. Going through the form each time would take a second more."""
    ((name, value),) = server.post("/admin/sign-in", data={"key": admin_key}).cookies.items()
    page.context.add_cookies([{"name": name, "value": value, "url": f"{server.url}/admin"}])
    page.goto("/admin")
    return page


@pytest.fixture
def hold(engine, server):
    """`engine.hold`, but a test that fails leaves nothing held for the next."""
    gates = []

    def hold(**options):
        gates.append(engine.hold(**options))
        return gates[-1]

    yield hold
    for gate in gates:
        gate.release()
    server.wait_idle()
