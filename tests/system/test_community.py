"""Invites, rotation, privacy, blocks, maintenance and usage, on two nodes and both databases."""

import contextlib
import csv
import io
import json
from collections import Counter
from types import SimpleNamespace

import pytest

from llm_server.util.redaction import digest
from tests.support.admin import admin_of
from tests.support.clients import APIS, begin, generate, in_parallel, wait_until
from tests.support.dialects import WAYS, ask
from tests.support.engine import Engine, words
from tests.support.services import Redis
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("mariadb")

PERSONAL = {"X-OpenWebUI-User-Email": "ann@example.org", "User-Agent": "a-client"}
only_on_sqlite = pytest.mark.parametrize("nodes", ["sqlite"], indirect=True)


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    """Gives two nodes on a kind of database, which are started when first asked for."""
    found = {}

    def start(kind):
        folder = tmp_path_factory.mktemp(kind)
        redis = Redis(folder)
        stack.callback(redis.kill)
        config = {"redis_url": redis.start().url, "public_url": "https://llm.example.org/"}
        config |= {"tiers": {"guest": {"max_new_tokens": 2}}, "refusals_per_minute": 1000}
        if kind == "sqlite":
            config["database_path"] = folder / "shared.db"
        else:
            config["mysql"] = request.getfixturevalue("mariadb").new_database()
        engine = stack.enter_context(Engine())
        here, there = (
            stack.enter_context(serving(engine.entry(name="gpu"), **config)) for _ in "12"
        )
        key = here.add_key(admin=True, name="admin")
        admin = admin_of(here, key)
        return SimpleNamespace(here=here, there=there, engine=engine, admin=admin, admin_key=key)

    with contextlib.ExitStack() as stack:
        yield lambda kind: found.get(kind) or found.setdefault(kind, start(kind))


@pytest.fixture(params=["sqlite", "mariadb"])
def nodes(request, started):
    nodes = started(request.param)
    nodes.engine.reset()
    return nodes


def listed(server, *command):
    return json.loads(server.cli(*command, "--format", "json").stdout)


def join(server, code, name="Ann"):
    return server.post("/api/join", {"code": code, "name": name})


def new_key(nodes, **fields):
    made = nodes.admin("POST", "/tokens", fields, 201)
    return made["token"], made["id"]


def held_stream(nodes, prompt="Hello", **caller):
    """On the node that the admin does not talk to."""
    gate = nodes.engine.hold(after=1, times=1)
    call = begin(nodes.there, "chat-stream", prompt, **caller)
    assert call.read() == words(1)
    return call, gate


def files_with(nodes, *texts):
    paths = [path for node in (nodes.here, nodes.there) for path in node.data_dir.glob("journal/*")]
    paths += nodes.here.database_path.parent.glob("*.db*")
    found = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            found += [(path.name, text) for text in texts if text.encode() in path.read_bytes()]
    return found


# Invites


def test_an_invite_is_exact_under_a_rush_and_names_are_made_unique(nodes):
    here, there = nodes.here, nodes.there
    made = here.cli("invite", "add", "--tier", "guest", "--uses", "5")
    code = made.stdout.strip()
    assert f"https://llm.example.org/join/{code}\n" in made.stderr

    answers = in_parallel(lambda node: join(node, code, "Rush"), [here, there] * 10)

    assert Counter(it.status_code for it in answers) == {200: 5, 403: 15}
    joined = [it.json() for it in answers if it.ok]
    assert sorted(it["name"] for it in joined) == ["Rush", "Rush-2", "Rush-3", "Rush-4", "Rush-5"]
    assert {generate(node, key=it["key"]).text for it in joined for node in (here, there)} == {
        words(2)
    }
    invite = listed(there, "invite", "list")[-1]
    assert (invite["state"], invite["uses"], invite["tier"]) == ("spent", 5, "guest")


def test_an_invite_that_will_not_do_says_why(nodes):
    def made(**wishes):
        return nodes.admin("POST", "/invites", wishes, 201)

    by_id, by_link, expired = made(), made(), made(expires_at="2999-01-31T00:00:00Z")
    nodes.here.sql("UPDATE invites SET expires_at = 1000 WHERE expires_at > 3e10")
    nodes.admin("POST", "/invites", {"expires_at": "2020-01-31T00:00:00Z"}, 400)
    nodes.admin("DELETE", f"/invites/{by_id['id']}")
    nodes.here.cli("invite", "revoke", by_link["link"])

    codes = [by_id["code"], by_link["code"], expired["code"], digest(made()["code"])]
    answers = [join(nodes.there, code) for code in codes]

    assert [(it.status_code, it.json()["error"]["code"]) for it in answers] == [
        *[(403, "revoked_invite")] * 2,
        (403, "expired_invite"),
        (404, "unknown_invite"),
    ]


@only_on_sqlite
def test_a_code_is_kept_out_of_logs_rows_and_lists(nodes):
    here = nodes.here
    code = nodes.admin("POST", "/invites", {"uses": 2}, 201)["code"]

    here.get(f"/join/{code}")
    assert join(here, code, f"{code}\n").json()["name"] == "[redacted]"
    headers = {"Referer": f"https://llm.example.org/join/{code}"}
    row = here.row_of(generate(here, prompt=f"Is {code} mine?", headers=headers))

    assert row["prompt"] == "Is [redacted] mine?"
    assert code not in here.log() + str(nodes.admin("GET", "/invites"))
    assert files_with(nodes, code) == []
    assert here.sql(f"SELECT uses FROM invites WHERE digest = '{digest(code)}'") == [{"uses": 1}]


# Rotation


def test_rotation_ends_the_old_key_and_keeps_its_id_limits_and_history(nodes):
    here, there = nodes.here, nodes.there
    first, key_id = new_key(nodes, name="careless", max_uses=3)
    generate(there, key=first)
    call, _ = held_stream(nodes, key=first)

    second = here.cli("token", "rotate", "careless").stdout.strip()

    assert call.finish().error == "This API key has been revoked."
    third = nodes.admin("POST", f"/tokens/{key_id}/rotate")["token"]
    for old in (first, second):
        refused = generate(there, "chat", key=old)
        assert (refused.status, refused.body["error"]["code"]) == (401, "revoked_api_key")
    last, spent = (generate(there, key=third) for _ in range(2))
    assert (there.row_of(last)["token"], last.status, spent.status) == (key_id, 200, 403)


@only_on_sqlite
def test_only_an_admin_rotates_and_an_admins_sign_ins_end(nodes):
    there = nodes.there
    (member, member_id), (admin, admin_id) = new_key(nodes), new_key(nodes, admin=True)
    assert there.post(f"/admin/api/tokens/{member_id}/rotate", key=member).status_code == 401
    cookies = dict(there.post("/admin/sign-in", data={"key": admin}).cookies)
    assert there.get("/admin/keys", cookies=cookies).status_code == 200

    rotated = nodes.admin("POST", f"/tokens/{admin_id}/rotate")["token"]

    assert there.get("/admin/keys", cookies=cookies).status_code != 200
    statuses = [there.get("/admin/api/tokens", key=key).status_code for key in (admin, rotated)]
    assert statuses == [401, 200]


# Privacy


def assert_private(row):
    assert (row["prompt"], row["response"]) == (None, None)
    assert json.loads(row["headers"]).keys() <= {"user-agent", "content-type", "content-length"}
    assert "private" not in str(row)


@only_on_sqlite
def test_no_log_keeps_rows_without_text_or_identifying_headers(nodes):
    here = nodes.here
    key = here.add_key("--no-log", rpm=1)

    served, refused = (
        here.row_of(generate(here, "chat", "private", stop=["private"], key=key, headers=PERSONAL))
        for _ in range(2)
    )

    assert (served["response_tokens"], refused["status"]) == (5, 429)
    assert_private(served)
    assert_private(refused)


@only_on_sqlite
def test_so_does_log_prompts_false(nodes, cleanup):
    def row():
        return nodes.there.row_of(generate(nodes.there, prompt="private", headers=PERSONAL))

    assert "ann@example.org" in row()["headers"]
    cleanup.callback(wait_until, lambda: row()["prompt"])
    cleanup.callback(nodes.there.edit_config, log_prompts=None)

    nodes.there.edit_config(log_prompts=False)

    wait_until(lambda: row()["prompt"] is None)
    assert_private(row())


@pytest.mark.parametrize("way", ["command", "api"])
def test_erasing_leaves_no_copy_and_keeps_the_totals(nodes, way):
    here, there = nodes.here, nodes.there
    key, key_id = new_key(nodes, user_header="X-User")
    traces = (f"confession-{way}", "10.0.113.201", f"erased-{way}@example.org")
    caller = {"key": key, "ip": traces[1], "headers": {"X-User": traces[2]}}
    kept = here.row_of(generate(here, prompt="Another member's"))
    here.row_of(generate(here, prompt=f"{traces[0]} " * 500, **caller))
    running, gate = held_stream(nodes, traces[0], **caller)
    generate(there, prompt=traces[0], **caller)  # may still be in the journal

    if way == "command":
        here.cli("token", "erase", key_id)
    else:
        assert nodes.admin("POST", f"/tokens/{key_id}/erase")["warning"] is None

    assert files_with(nodes, *traces) == []
    gate.release()
    there.row_of(running.finish())
    rows = here.sql(f"SELECT * FROM prompts WHERE token = '{key_id}'")
    assert [(it["prompt"], it["response"], it["headers"], it["ip"]) for it in rows] == [
        (None, None, None, "")
    ] * 3
    (total,) = nodes.admin("GET", f"/usage?key={key_id}&by=address,user")["rows"]
    assert (total["address"], total["user"], total["response_tokens"]) == ("", "", 15)
    assert nodes.admin("GET", f"/tokens/{key_id}")["uses"] == 3
    assert here.sql(f"SELECT prompt FROM prompts WHERE id = {kept['id']}")[0]["prompt"]
    wait_until(lambda: not files_with(nodes, *traces))
    assert here.row_of(generate(here, prompt="Afterwards", key=key))["prompt"] == "Afterwards"


# Blocks


def test_a_block_ends_running_requests_and_holds_until_it_is_lifted(nodes):
    here, there = nodes.here, nodes.there
    covered, _ = held_stream(nodes, ip="10.0.2.7")
    spared, gate = held_stream(nodes, ip="10.0.3.7")

    here.cli("block", "add", "10.0.2.99/24", "--for", "12h")

    assert covered.finish().error.startswith("Your address is blocked on this server until 20")
    gate.release()
    assert spared.finish().text == words(5)
    assert generate(there, ip="10.0.2.8", key=nodes.admin_key).status == 403
    assert there.get("/v1/models", ip="::ffff:10.0.2.8").status_code == 403
    (block,) = nodes.admin("GET", "/blocks")["blocks"]
    assert block["address"] == listed(there, "block", "list")[0]["address"] == "10.0.2.0/24"
    assert block["ends_at"] - block["created_at"] == pytest.approx(12 * 3600, abs=5)
    nodes.admin("DELETE", "/blocks/10.0.2.0/24")
    assert generate(there, ip="10.0.2.8").status == 200


@only_on_sqlite
def test_a_block_ends_by_itself(nodes):
    nodes.admin("POST", "/blocks", {"address": "fd00:db8::/32", "for": "2s"}, 201)

    assert generate(nodes.there, ip="fd00:db8::1").status == 403
    wait_until(lambda: nodes.there.get("/v1/models", ip="fd00:db8::1").ok, interval=0.1)
    assert nodes.admin("GET", "/blocks") == {"blocks": []}


@only_on_sqlite
def test_a_block_of_the_admin_or_a_trusted_proxy_needs_confirming(nodes):
    here, admin, own = nodes.here, nodes.admin, {"address": "198.18.0.0/16"}

    assert "your own address" in str(admin("POST", "/blocks", own, 409, ip="198.18.0.1"))
    assert "trusted proxy" in str(admin("POST", "/blocks", {"address": "127.9.0.0/16"}, 409))
    assert "add --yes" in here.cli("block", "add", "127.9.0.0/16", check=False).stderr
    assert admin("GET", "/blocks") == {"blocks": []}

    admin("POST", "/blocks", own | {"confirm": True}, 201, ip="198.18.0.1")
    admin("GET", "/blocks", status=403, ip="198.18.0.1")
    here.cli("block", "remove", own["address"])
    admin("GET", "/blocks", ip="198.18.0.1")


# Maintenance


def test_maintenance_is_told_in_every_dialect_and_lets_admins_through(nodes, cleanup):
    there, message = nodes.there, "Back at five ☕"
    running, gate = held_stream(nodes)
    cleanup.callback(nodes.admin, "PUT", "/maintenance", {"on": False})

    nodes.here.cli("maintenance", "on", "--message", message)

    gate.release()
    assert running.finish().text == words(5)
    for api in APIS:
        refused = generate(there, api)
        assert message in refused.shown
        assert refused.status == (101 if api == "websocket" else 503)
        assert generate(there, api, key=nodes.admin_key).text == words(5)
    assert {(it.status, it.error) for it in (ask(there, way) for way in WAYS)} == {(503, message)}
    for path in ("/v1/embeddings", "/api/embed", "/v1/rerank"):
        refused = there.post(path, {"input": "a", "query": "a", "documents": ["b"]})
        assert (refused.status_code, message in str(refused.json())) == (503, True)
    assert (there.get("/health").status_code, there.stats()["maintenance"]) == (200, message)
    assert nodes.admin("GET", "/maintenance") == {"on": True, "message": message}
    nodes.here.cli("maintenance", "off")
    assert generate(there).status == 200


# Usage


def test_usage_is_by_any_group_for_any_dates_and_heaviest_first(nodes):
    here, engine = nodes.here, nodes.engine
    (light, _), (heavy, heavy_id) = (
        new_key(nodes, name="=light", tier="guest"),
        new_key(nodes, name="heavy"),
    )
    for day, key, tokens in (
        (1, light, 10),
        (2, light, 20),
        (3, heavy, 60),
        (3, None, 40),
        (4, light, 80),
    ):
        engine.reply("Hi", usage=(tokens, 1), times=1)
        ip = f"10.0.{day}.{tokens}"
        row = nodes.there.row_of(generate(nodes.there, key=key, ip=ip))
        move_to(here, f"2001-01-0{day}", row)
    dates = ("--since", "2001-01-02", "--until", "2001-01-03")

    def by(group):
        rows = nodes.admin("GET", f"/usage?since={dates[1]}&until={dates[3]}&by={group}")["rows"]
        return [(row["name" if group == "key" else group], row["prompt_tokens"]) for row in rows]

    assert by("key") == [("heavy", 60), ("(no key)", 40), ("=light", 20)]
    assert by("tier") == [("", 60), ("anonymous", 40), ("guest", 20)]
    assert by("address") == [("10.0.3.60", 60), ("10.0.3.40", 40), ("10.0.2.20", 20)]
    assert by("backend") + by("model") == [("gpu", 120), ("test-model", 120)]
    assert by("day") == [("2001-01-02", 20), ("2001-01-03", 100)]
    table = here.cli("usage", *dates, "--by", "key", "--format", "csv").stdout
    download = here.get(
        f"/admin/api/usage?since={dates[1]}&until={dates[3]}&format=csv", key=nodes.admin_key
    )
    assert download.text.splitlines() == table.splitlines()
    assert [row["name"] for row in csv.DictReader(io.StringIO(table))][2] == "'=light"
    for reference, address in (
        (heavy_id, "10.0.3.60"),
        ("heavy", "10.0.3.60"),
        ("none", "10.0.3.40"),
    ):
        found = nodes.admin("GET", f"/usage?until={dates[3]}&by=address&key={reference}")["rows"]
        assert [row["address"] for row in found] == [address]
    nodes.admin("GET", "/usage?key=nobody", status=404)


def move_to(server, day, row):
    """Its totals alone, since no other request had its address."""
    server.sql(f"UPDATE usage_detail SET day = '{day}' WHERE address = '{row['ip']}'")
    counts = f"1, {row['prompt_tokens']}, {row['response_tokens']}"
    columns = "token, day, model, requests, prompt_tokens, response_tokens"
    values = f"'{row['token'] or ''}', '{day}', '{row['model']}', {counts}"
    server.sql(f"INSERT INTO daily_usage ({columns}) VALUES ({values})")
