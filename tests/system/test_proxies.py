"""Behind real nginx and real Caddy, set up with the examples in config/."""

import re
from types import SimpleNamespace

import pytest
import requests

from llm_server.wire.pacing import MANY_STREAMS
from tests.support import forking
from tests.support.clients import APIS, STREAMING_APIS, begin, generate, others_running, wait_until
from tests.support.engine import Engine, words
from tests.support.lending import CONSENTING, Lender
from tests.support.ports import HOST, free_port, is_listening
from tests.support.processes import ROOT, ProcessTree
from tests.support.services import make_certificate, require
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("nginx")

EXAMPLE = (ROOT / "config/nginx.conf").read_text()
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


def start_nginx(folder, upstream_port, listen_options="", site=EXAMPLE):
    """Only the example's ports and the folder of its logs are changed."""
    port = free_port()
    for old, new in (
        ("listen 80;", f"listen {HOST}:{port}{listen_options};"),
        ("127.0.0.1:5000", f"{HOST}:{upstream_port}"),
        ("/var/log/nginx", str(folder)),
    ):
        assert old in site
        site = site.replace(old, new)
    paths = "".join(f"{name}_temp_path {name};" for name in TEMPORARY)
    main = "daemon off; master_process off; pid nginx.pid; events {}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {paths}\n{site} }}")
    command = [require("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    process = ProcessTree(command, folder / "nginx.log")
    process.wait_ready(lambda: is_listening(port), timeout=20)
    return SimpleNamespace(url=f"http://{HOST}:{port}", folder=folder, kill=process.kill)


def start_caddy(folder, upstream_port, scheme="http"):
    """Only the example's addresses are changed, and Caddy is kept from the rest of the machine."""
    port, site = free_port(), (ROOT / "config/Caddyfile").read_text()
    contained = f"admin off\nskip_install_trust\nauto_https disable_redirects\ndefault_bind {HOST}"
    for old, new in (
        ("\nllm.example.org {", f"\n{scheme}://{HOST}:{port} {{"),
        ("127.0.0.1:5000", f"{HOST}:{upstream_port}"),
        ("\n{\n", f"\n{{\n{contained}\n"),
    ):
        assert old in site
        site = site.replace(old, new)
    (folder / "Caddyfile").write_text(site)
    homes = {name: str(folder) for name in ("HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME")}
    command = [require("caddy"), "run", "--config", folder / "Caddyfile"]
    process = ProcessTree(command, folder / "caddy.log", homes)
    process.wait_ready(lambda: is_listening(port), timeout=20)
    return SimpleNamespace(url=f"{scheme}://{HOST}:{port}", folder=folder, kill=process.kill)


@pytest.fixture(scope="module")
def engine():
    with Engine(context=10_000_000) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with serving(engine) as server:
        yield server


@pytest.fixture(scope="module")
def nginx(server, tmp_path_factory):
    nginx = start_nginx(tmp_path_factory.mktemp("nginx"), server.port)
    yield nginx
    nginx.kill()


@pytest.fixture(scope="module", params=[start_nginx, start_caddy])
def proxy(request, server, tmp_path_factory):
    proxy = request.param(tmp_path_factory.mktemp("proxy"), server.port)
    yield proxy
    proxy.kill()


@pytest.mark.parametrize("api", APIS)
def test_every_api_works_with_a_prompt_over_nginxs_usual_limit(proxy, api):
    result = generate(proxy, api, "long " * 250_000)

    assert (result.text, result.complete) == (words(5), True)


@pytest.mark.parametrize("api", STREAMING_APIS)
def test_a_token_arrives_before_the_next_is_made(proxy, engine, api):
    gate = engine.hold(after=1, times=1)
    call = begin(proxy, api, timeout=10)

    assert call.read() == words(1)

    gate.release()
    assert call.finish().text == words(5)


@pytest.mark.parametrize("api", ["kobold", "chat-stream", "websocket"])
def test_a_client_that_leaves_stops_the_engine(proxy, engine, api):
    gate = engine.hold(after=1, times=1)

    with begin(proxy, api):
        gate.wait()

    wait_until(lambda: engine.last.outcome == "cancelled")


def test_the_server_learns_the_clients_own_address(proxy, server):
    with requests.Session() as session:
        session.get_adapter(proxy.url).init_poolmanager(1, 1, source_address=("127.0.0.9", 0))
        response = session.post(f"{proxy.url}/api/v1/generate", json={"prompt": "Hi"})

    assert server.row_of(response)["ip"] == "127.0.0.9"


def test_caddy_logs_no_key_and_no_invite_even_while_the_server_is_down(server, cleanup, tmp_path):
    key, code = server.add_key(), server.cli("invite", "add").stdout.strip()
    caddy = start_caddy(tmp_path, free_port())
    cleanup.callback(caddy.kill)

    for path in (f"/key/{key}/v1/models", f"/v1/models?key={key}", f"/join/{code}"):
        assert requests.get(caddy.url + path, headers={"X-Api-Key": key}).status_code == 502

    log = tmp_path / "caddy.log"
    wait_until(lambda: log.read_text().count("connection refused") == 3)
    assert key not in log.read_text() and code not in log.read_text()


def test_a_lender_and_a_member_meet_through_caddys_https(make_server, engine, cleanup, tmp_path):
    server = make_server(wait="port", cluster=[], tiers=CONSENTING)
    caddy = start_caddy(tmp_path, server.port, "https")
    cleanup.callback(caddy.kill)
    wait_until(lambda: "certificate obtained" in (tmp_path / "caddy.log").read_text())
    root = str(tmp_path / "caddy/pki/authorities/local/root.crt")
    key, trust = server.add_key(lender=True, models="test-model"), {"REQUESTS_CA_BUNDLE": root}
    lender = Lender(tmp_path, caddy, key, engine, program=forking.COMMAND, env=trust)
    cleanup.callback(lender.close)
    lender.says("Lending")

    body = {"prompt": "Hi", "max_tokens": 5, "model": "test-model"}
    answer = requests.post(f"{caddy.url}/v1/completions", json=body, verify=root)

    assert answer.json()["choices"][0]["text"] == words(5)
    assert f"{caddy.url}/openai" in requests.get(caddy.url, verify=root).text


def test_nginx_logs_no_key_even_while_the_server_is_down(nginx, server, cleanup, tmp_path):
    key = server.add_key()
    orphaned = start_nginx(tmp_path, free_port())
    cleanup.callback(orphaned.kill)

    for proxy, status in ((nginx, 200), (orphaned, 502)):
        assert generate(proxy, prefix=f"/{key}").status != 200
        assert generate(proxy, path=f"/v1/generate?key={key}").status == status
        assert generate(proxy, prefix=f"/key/{key}").status == status

        access_log = proxy.folder / "llm-server.access.log"
        wait_until(lambda log=access_log: "/key/-/v1/generate" in log.read_text())
        assert not any(key in log.read_text() for log in proxy.folder.glob("*.log"))


def test_nginx_logs_no_invite(nginx, server):
    code = server.cli("invite", "add").stdout.strip()

    for path in (f"/join/{code}", f"/key/k/join/{code}", f"/{code}", f"/api/join?code={code}"):
        requests.get(nginx.url + path)

    wait_until(lambda: "/api/join" in (nginx.folder / "llm-server.access.log").read_text())
    assert not any(code in log.read_text() for log in nginx.folder.glob("*.log"))
    assert code not in server.log()


def test_it_works_under_a_path_as_the_example_says(server, cleanup, tmp_path):
    lines = "".join(re.findall(r"(?m)^    #(?! \S)(.*\n)", EXAMPLE))
    site, changes = re.subn(r"location / \{\n.*\n", lines, EXAMPLE)
    assert (changes, lines.count("\n")) == (1, 3)
    proxy = start_nginx(tmp_path, server.port, site=site)
    cleanup.callback(proxy.kill)
    key = server.add_key(admin=True)

    texts = {generate(proxy, api, prefix=f"/llm/key/{key}").text for api in APIS}
    headers = {"Authorization": f"Bearer {key}"}
    invite = requests.post(f"{proxy.url}/llm/admin/api/invites", headers=headers).json()
    requests.get(invite["link"])
    sign_in = requests.get(f"{proxy.url}/llm/admin")

    assert texts == {words(5)}
    assert invite["link"] == f"{proxy.url}/llm/join/{invite['code']}"
    assert 'action="/llm/admin/sign-in' in sign_in.text
    logged = (tmp_path / "llm-server.access.log").read_text()
    assert "/llm/key/-/v1/generate" in logged
    assert key not in logged and invite["code"] not in logged


def test_an_engine_behind_tls_is_used_only_if_its_certificate_is_trusted(
    make_server, engine, tmp_path, cleanup
):
    certificate = make_certificate(tmp_path / "both.pem")
    tls = f" ssl; ssl_certificate {certificate}; ssl_certificate_key {certificate}"
    proxy = start_nginx(tmp_path, engine.port, tls)
    cleanup.callback(proxy.kill)
    backend = {"backend_url": proxy.url.replace("http:", "https:"), "concurrent_gens": 64}

    trusting = make_server(backend, env={"REQUESTS_CA_BUNDLE": str(certificate)})
    wary = make_server(backend, wait="port")

    assert {generate(trusting, api, max_tokens=500).text for api in APIS} == {words(500)}
    assert generate(wary).status == 503
    assert "SSLError" in wary.log()

    # A busy process holds its reads, and must then take many of TLS's records at once.
    engine.pace(0.001)
    with others_running(trusting, engine, MANY_STREAMS):
        assert generate(trusting, "chat-stream", max_tokens=1000, timeout=20).text == words(1000)
