"""`llm-server usage`."""

import time
from pathlib import Path

import click

from llm_server.commands.common import config_option, database_of, format_option, show
from llm_server.database.keys import load_keys
from llm_server.database.usage import DAY, day_of, usage_report

_GROUPS = ("key", "model", "day")


@click.command()
@config_option
@click.option("--by", type=click.Choice(_GROUPS), multiple=True, help="Repeatable. Default: all.")
@click.option("--days", type=click.IntRange(1, 20000), help="Only so many days (UTC), up to today.")
@format_option
def usage(config: Path | None, by: tuple[str, ...], days: int | None, output: str) -> None:
    """Show requests and tokens by key, model and day."""
    database = database_of(config)
    groups = list(dict.fromkeys(by or _GROUPS))
    since = day_of(time.time() - (days - 1) * DAY) if days else ""
    rows = database.run(usage_report, groups, since)
    columns = [*groups, "requests", "prompt_tokens", "response_tokens"]
    if "key" in groups:
        columns.insert(columns.index("key") + 1, "name")
        names = {"": "(no key)"} | {key.id: key.name for key in database.run(load_keys).values()}
        rows = [row | {"name": names.get(row["key"], "")} for row in rows]
    show(columns, rows, output)
