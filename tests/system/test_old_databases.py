"""Serving from a database that was there before us. The same on SQLite and MariaDB."""

from tests.support.clients import generate


def test_old_tables_are_adopted_or_kept_and_their_keys_serve(make_server, engine, storage, sql):
    sql("CREATE TABLE token_auth (token VARCHAR(100) PRIMARY KEY, priority INT)")
    sql("INSERT INTO token_auth VALUES ('plain-key', 3), ('no-priority', NULL)")
    sql("CREATE TABLE prompts (ip TEXT, prompt TEXT, timestamp INT)")
    sql("CREATE INDEX ix_prompts_timestamp ON prompts (timestamp)")
    sql("INSERT INTO prompts VALUES ('10.0.2.1', 'of old', 5)")
    sql("CREATE TABLE prompts_old (taken INT)")

    server = make_server(engine, auth_required=True, **storage)
    sql("INSERT INTO token_auth (token, priority) VALUES ('added-later', 4)")
    server.wait_for_key("added-later")

    for key, priority in (("plain-key", 3), ("no-priority", 9999), ("added-later", 4)):
        assert generate(server, key=key).status == 200
        assert server.get("/api/usage", key=key).json()["key"]["priority"] == priority
    assert generate(server, key="PLAIN-KEY").status == 401
    server.rows(4)
    assert sql("SELECT * FROM prompts_old_2") == [("10.0.2.1", "of old", 5)]
