"""A row that is more than the database takes."""

import json

from llm_server.commands.common import database_of
from llm_server.database.request_log import insert_rows
from tests.support.stored import make_row


def test_a_row_too_large_for_mariadb_loses_only_the_start_of_its_prompt(mariadb, mysql, tmp_path):
    (config := tmp_path / "config.yml").write_text(json.dumps({"mysql": mysql}))
    packet = mariadb.sql("SELECT @@max_allowed_packet AS n")[0]["n"]
    database = database_of(config)

    database.run(
        insert_rows, [make_row(), make_row(prompt="'" * (packet // 2) + "end"), make_row()]
    )

    database.close()
    ends = mariadb.sql("SELECT RIGHT(prompt, 4) AS it FROM prompts", database=mysql["database"])
    assert [end["it"] for end in ends] == [None, "'end", None]
