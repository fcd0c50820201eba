"""Keys are read again only when their table has changed."""

from llm_server.database.keys import KeyReader
from llm_server.database.migrations import migrate


def test_an_unchanged_table_is_not_read_again(database, sql):
    database.run(migrate)
    rows = ", ".join(f"('key-{number:05}', 100)" for number in range(10_000))
    sql(f"INSERT INTO token_auth (token, priority) VALUES {rows}")
    reader = KeyReader()

    assert len(database.run(reader.changed_keys)) == 10_000
    assert database.run(reader.changed_keys) is None

    sql("UPDATE token_auth SET revoked = 1 WHERE token = 'key-09999'")
    assert sum(key.revoked for key in database.run(reader.changed_keys).values()) == 1
