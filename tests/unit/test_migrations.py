"""The schema, and databases that were there before us. The same on SQLite and MariaDB."""

import json
import subprocess
import sys
import time

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from llm_server.database.keys import load_keys
from llm_server.database.migrations import migrate
from llm_server.database.tables import metadata
from llm_server.errors import SetupError
from llm_server.util.redaction import digest
from tests.support.clients import in_parallel


def differences(connection):
    options = {"compare_type": True, "compare_server_default": True}
    found = compare_metadata(MigrationContext.configure(connection, opts=options), metadata)
    return [difference for difference in found if difference[0] != "remove_table"]


def test_the_migrations_make_the_tables_that_the_code_declares(database):
    database.run(migrate)

    assert database.run(differences) == []
    names = database.run(lambda connection: sa.inspect(connection).get_table_names())
    assert set(names) == {*metadata.tables, "alembic_version"}


MIGRATE = """
import pathlib, sys
from llm_server.config.loading import ConfigSource
from llm_server.database.migrations import upgrade_database

upgrade_database(ConfigSource(pathlib.Path(sys.argv[1])).load())
"""


def test_several_nodes_may_migrate_at_once(storage, database, sql, tmp_path):
    sql("CREATE TABLE token_auth (token VARCHAR(100) PRIMARY KEY, priority INT)")
    sql("INSERT INTO token_auth VALUES ('old', 1)")
    (config := tmp_path / "config.yml").write_text(json.dumps(storage))
    command = [sys.executable, "-c", MIGRATE, config]

    nodes = in_parallel(lambda _: subprocess.run(command, capture_output=True), range(4), 110)

    assert [node.returncode for node in nodes] == [0] * 4, nodes
    assert len(database.run(load_keys)) == 1
    assert database.run(differences) == []


def test_a_migration_that_was_cut_short_is_finished(database, sql):
    database.run(migrate)
    on_table = " ON prompts" if database.engine.name == "mysql" else ""
    for statement in (
        "DELETE FROM alembic_version",
        "DROP TABLE visitors",
        "ALTER TABLE daily_usage DROP COLUMN waived_tokens",
        "ALTER TABLE daily_usage DROP COLUMN free_requests",
        f"DROP INDEX ix_prompts_ip{on_table}",
    ):
        sql(statement)

    database.run(migrate)

    assert database.run(differences) == []


def test_a_database_from_a_newer_release_is_left_alone(database, sql):
    database.run(migrate)
    sql("UPDATE alembic_version SET version_num = '9999'")

    with pytest.raises(SetupError, match="newer release"):
        database.run(migrate)


def test_old_keys_keep_their_limits(database, sql):
    columns = "priority INT, uses INT, max_uses INT, expire VARCHAR(30), disabled BOOL, note TEXT"
    sql(f"CREATE TABLE token_auth (token VARCHAR(100), {columns})")
    sql(f"""INSERT INTO token_auth VALUES
        ('partly-used', 1, 7, 10, '{int(time.time()) + 1000}', 0, 'kept'),
        ('expired', 1, 0, NULL, '2020-01-31 00:00:00', 0, NULL),
        ('disabled', 1, 0, NULL, NULL, 1, NULL)""")

    database.run(migrate)

    keys = database.run(load_keys)
    found = [keys[digest(token)] for token in ("partly-used", "expired", "disabled")]
    assert [(key.state, key.max_uses) for key in found] == [
        ("active", 3),
        ("expired", None),
        ("revoked", None),
    ]
    assert ("kept",) in sql("SELECT note FROM token_auth_old")
