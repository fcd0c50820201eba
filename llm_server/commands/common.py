"""The `--config` option, and tables for a terminal, a program or a spreadsheet."""

import csv
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
import orjson

from llm_server.commands.announcing import announce_change
from llm_server.config.loading import ConfigSource
from llm_server.database.connection import Database
from llm_server.database.migrations import open_database
from llm_server.generation import Json

config_option = click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The YAML file. Default: $LLM_SERVER_CONFIG, else config/config.yml.",
)
format_option = click.option(
    "--format", "output", type=click.Choice(["table", "json", "csv"]), default="table"
)


def database_of(config: Path | None) -> Database:
    return open_database(ConfigSource.find(config).load())


@contextmanager
def changing(config: Path | None) -> Iterator[Database]:
    """The block ends when every running process obeys what was changed in it."""
    settings = ConfigSource.find(config).load()
    yield open_database(settings)
    announce_change(settings)


def show(columns: Sequence[str], rows: list[Json], output: str) -> None:
    if output == "json":
        click.echo(orjson.dumps(rows, option=orjson.OPT_INDENT_2))
    elif output == "csv":
        cells = [[_inert(row[column]) for column in columns] for row in rows]
        csv.writer(sys.stdout).writerows([columns, *cells])
    else:
        lines = [list(columns), *([_printable(row[column]) for column in columns] for row in rows)]
        widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
        for line in lines:
            click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula, and round an id like 1234e5."""
    at_risk = isinstance(value, str) and re.match(r"\s*[=+@-]|\d+(e\d+)?$", value)
    return f"'{value}" if at_risk else value


def _printable(value: object) -> str:
    text = "-" if value in (None, "") else str(value)
    return text if text.isprintable() else repr(text)[1:-1]
