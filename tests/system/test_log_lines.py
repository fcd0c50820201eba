"""One line in the log for each request."""

import json

from tests.support.clients import APIS, generate


def request_id(result):
    return result.headers.get("X-Request-Id") or result.body["request_id"]


def test_one_id_joins_the_reply_the_log_line_and_the_row(server):
    results = [generate(server, api) for api in APIS]
    results += [generate(server, api, temperature="hot") for api in APIS]

    lines = [line for line in server.log().splitlines() if "request_id=" in line]
    logged = [dict(field.split("=") for field in line.split()[2:]) for line in lines]
    ids = [request_id(result) for result in results]
    assert [it["request_id"] for it in logged] == ids
    assert [row["request_id"] for row in server.rows(len(ids))] == ids
    assert [it["outcome"] for it in logged] == ["served"] * len(APIS) + ["refused"] * len(APIS)
    assert "Hello" not in server.log()


def test_in_json_every_line_of_the_log_is_json(make_server, engine):
    server = make_server(engine, log_format="json")
    engine.reply("Hi", usage=(7, 1))

    result = generate(server, ip="10.0.2.7")
    server.stop()

    lines = server.log().splitlines()  # with the banner, which goes to stdout
    entries = [
        json.loads(it)
        for it in lines
        if it and not it.startswith(("  ", "llm-server is", "This machine"))
    ]
    (entry,) = [entry for entry in entries if "request_id" in entry]
    facts = {"request_id": request_id(result), "ip": "10.0.2.7", "status": 200, "prompt_tokens": 7}
    assert entry.items() >= facts.items()
    assert all({"time", "level"} <= entry.keys() for entry in entries)
