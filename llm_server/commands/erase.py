"""`llm-server erase`, and what it shares with `token erase`."""

from pathlib import Path

import click

from llm_server.accounts import erasing
from llm_server.commands.announcing import announce_change
from llm_server.commands.common import config_option, database_of, settings_of
from llm_server.database.erasure import Subject
from llm_server.database.journal import Journal
from llm_server.database.request_log import insert_rows
from llm_server.errors import SetupError


@click.command()
@config_option
@click.option("--address", help="All that came from this address without a key.")
@click.option("--request", "request_id", metavar="ID", help="One request.")
def erase(config: Path | None, address: str | None, request_id: str | None) -> None:
    """Remove stored text, addresses and headers. For a key, use `token erase`."""
    subject = erasing.subject_of(address, request_id)
    erase_and_report(config, subject, f"the {subject.kind} {subject.name}")


def erase_and_report(config: Path | None, subject: Subject, whose: str) -> None:
    settings, database = settings_of(config), database_of(config)

    def empty_journals() -> bool:
        is_confirmed = announce_change(settings, flush=True)
        journal = Journal(settings.data_dir / "journal")
        journal.adopt_orphans()  # of a server that was stopped before it could write them
        for rows in journal.unwritten():
            database.run(insert_rows, rows)
        return is_confirmed

    erased = erasing.erase(database, settings, subject, empty_journals)
    click.echo(f"Erased {erased.rows} rows of {whose}.", err=True)
    if erased.warning:
        raise SetupError(erased.warning)
