"""What the commands share: options, and tables for a terminal, a program or a spreadsheet."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import click
import orjson
from pydantic import BaseModel, ValidationError

from llm_server.commands.announcing import announce_change
from llm_server.config.loading import ConfigSource
from llm_server.config.schema import Settings
from llm_server.database.connection import Database
from llm_server.database.migrations import open_database
from llm_server.errors import SetupError
from llm_server.generation import Json
from llm_server.text.csv_export import as_csv
from llm_server.util.durations import moment_of

Fields = TypeVar("Fields", bound=BaseModel)

_END_OF_9999 = 253_402_300_799

config_option = click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The YAML file. Default: $LLM_SERVER_CONFIG, else config/config.yml.",
)
format_option = click.option(
    "--format", "output", type=click.Choice(["table", "json", "csv"]), default="table"
)


def settings_of(config: Path | None) -> Settings:
    return ConfigSource.find(config).load()


def database_of(config: Path | None) -> Database:
    return open_database(settings_of(config))


@contextmanager
def changing(config: Path | None) -> Iterator[Database]:
    settings = settings_of(config)
    yield open_database(settings)
    announce_change(settings)


def checked(fields: type[Fields], options: Json) -> Fields:
    try:
        return fields.model_validate(options)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        raise SetupError(f"--{str(problem['loc'][0]).replace('_', '-')}: {reason}.") from None


def moment(option: str, text: str) -> datetime | None:
    try:
        return moment_of(text)
    except ValueError as error:
        raise SetupError(f"{option}: {error}.") from None


def iso(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(min(max(int(seconds), 0), _END_OF_9999), UTC).isoformat()


def show(columns: Sequence[str], rows: list[Json], output: str) -> None:
    if output == "json":
        click.echo(orjson.dumps(rows, option=orjson.OPT_INDENT_2))
    elif output == "csv":
        sys.stdout.write(as_csv(columns, rows))
    else:
        lines = [list(columns), *([_printable(row[column]) for column in columns] for row in rows)]
        widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
        for line in lines:
            click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def _printable(value: object) -> str:
    text = "-" if value in (None, "") else str(value)
    return text if text.isprintable() else repr(text)[1:-1]
