"""Fixtures that run a test on an empty SQLite database and on an empty MariaDB one."""

import pytest

from llm_server.config.loading import ConfigSource
from llm_server.database.connection import Database


@pytest.fixture(params=["sqlite", "mariadb"])
def storage(request, tmp_path):
    if request.param == "sqlite":
        return {"database_path": str(tmp_path / "test.db")}
    return {"mysql": request.getfixturevalue("mariadb").new_database()}


@pytest.fixture
def database(storage, cleanup):
    database = Database(ConfigSource(flags=storage).load())
    cleanup.callback(database.close)
    return database


@pytest.fixture
def sql(database):
    def run(connection, statement):
        result = connection.exec_driver_sql(statement)
        return [tuple(row) for row in result] if result.returns_rows else None

    return lambda statement: database.run(run, statement)
